"""Sample replies in a batch, then score each alone with gradients, as reinforcement learning does.

With slantile, the sampled log-probabilities equal the scored ones, so the update is on-policy.
"""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import slantile.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["Once upon a time", "The three largest cities of Europe, in order of size, are"]
NEW_TOKENS = 8


def log_probabilities(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    every: torch.Tensor = torch.ops.slantile.log_softmax(logits.float())
    return every.gather(-1, tokens.unsqueeze(-1))


def largest_difference(model: Any, batch: Any) -> float:
    torch.manual_seed(0)
    rollout = model.generate(
        **batch,
        do_sample=True,
        min_new_tokens=NEW_TOKENS,
        max_new_tokens=NEW_TOKENS,
        output_logits=True,
        return_dict_in_generate=True,
    )
    replies = rollout.sequences[:, -NEW_TOKENS:]
    sampled = log_probabilities(torch.stack(rollout.logits, 1), replies)

    scored = []
    for ids, mask, reply in zip(batch.input_ids, batch.attention_mask, replies, strict=True):
        logits = model(torch.cat((ids[mask == 1], reply[:-1]))[None]).logits[0, -NEW_TOKENS:]
        scored.append(log_probabilities(logits, reply))  # ready for backward()
    return float((torch.stack(scored).detach() - sampled).abs().max())


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    batch = tokenizer(PROMPTS, padding=True, return_tensors="pt")
    print(f"stock: log-probabilities differ by up to {largest_difference(model, batch)}")
    slantile.torch.accelerate(model)
    print(f"slantile: log-probabilities differ by up to {largest_difference(model, batch)}")


if __name__ == "__main__":
    main()
