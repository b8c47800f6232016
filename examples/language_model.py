"""Run a Hugging Face model in bfloat16 through slantile, and compare it with stock PyTorch.

python examples/language_model.py --accuracy --speed
"""

import argparse
import copy
import json
import statistics
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import slantile.torch
from slantile.models.evaluation import speed

PASSAGE = (
    "A matrix product reads each weight once for every token, unless tokens are taken together. "
    "That is why a prompt is digested quickly, while the answer arrives a word at a time: the "
    "first is limited by arithmetic and the second by memory. Halving the size of each number "
    "therefore helps twice, provided that the sums are still kept in a wider type. "
)
PREFILL_TOKENS = 512
DECODE_TOKENS = 16


def generate(model: Any, tokenizer: Any, prompt: str, new_tokens: int) -> str:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    tokens = model.generate(**inputs, max_new_tokens=new_tokens, do_sample=False)
    return str(tokenizer.decode(tokens[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))


def logit_errors(models: dict[str, Any], reference: Any, tokens: torch.Tensor) -> dict[str, float]:
    exact = reference(tokens).logits
    return {
        name: float((model(tokens).logits.float() - exact).square().mean().sqrt())
        for name, model in models.items()
    }


def speeds(models: dict[str, Any], tokens: torch.Tensor, rounds: int) -> dict[str, Any]:
    """Medians over rounds in which the models take turns."""
    for model in models.values():
        speed(model, tokens[:, :32], DECODE_TOKENS)  # warm up
    runs = [
        {name: speed(model, tokens, DECODE_TOKENS) for name, model in models.items()}
        for _ in range(rounds)
    ]
    return {
        f"{phase}_tokens_per_second": {
            name: statistics.median(run[name][index] for run in runs) for name in models
        }
        for index, phase in enumerate(("prefill", "decode"))
    }


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--prompt", default="What is the capital of France?")
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--accuracy", action="store_true", help="compare logits with float32's")
    parser.add_argument("--speed", action="store_true", help="time prefill and decoding")
    parser.add_argument("--rounds", type=int, default=3, help="of timing")
    parser.add_argument("--json", action="store_true")
    return parser.parse_args()


@torch.inference_mode()
def main() -> None:
    args = parse_arguments()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    models = {"stock": copy.deepcopy(model)} if args.accuracy or args.speed else {}

    models["slantile"] = slantile.torch.accelerate(model)  # the only change to a stock program

    text = generate(model, tokenizer, args.prompt, args.new_tokens)
    figures = {}
    if args.accuracy:
        reference = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
        # Rounding errors within one sequence are correlated, so take several.
        tokens = tokenizer(PASSAGE, return_tensors="pt").input_ids[0].unfold(0, 16, 4)
        figures["logit_rms_error"] = logit_errors(models, reference, tokens)
    if args.speed:
        tokens = tokenizer(PASSAGE * 10, return_tensors="pt").input_ids[:, :PREFILL_TOKENS]
        figures |= speeds(models, tokens, args.rounds)

    if args.json:
        print(json.dumps({"text": text, **figures}, indent=2))
        return
    print(text)
    for name, values in figures.items():
        stock, ours = values["stock"], values["slantile"]
        print(f"{name.replace('_', ' ')}: {ours:.4g}, stock {stock:.4g} ({ours / stock:.2f}x)")


if __name__ == "__main__":
    main()
