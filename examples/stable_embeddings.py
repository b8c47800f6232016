"""Embed sentences alone and in a padded batch. With slantile, the embeddings are identical."""

from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

import slantile.torch

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = [
    "Hello!",
    "A search index should not change when its documents arrive in another order.",
    "What is a prime number?",
    "The river rises in the mountains, crosses three countries, and ends in a wide delta.",
]


def embed(model: Any, tokenizer: Any, sentences: list[str]) -> list[torch.Tensor]:
    batch = tokenizer(sentences, padding=True, return_tensors="pt")
    states = model(**batch).last_hidden_state
    # The bits of PyTorch's mean would depend on the padding, so slantile pools each sentence.
    rows = [state[mask == 1] for state, mask in zip(states, batch.attention_mask, strict=True)]
    return [slantile.matmul(torch.ones(len(row)), row) / len(row) for row in rows]


def count_identical(model: Any, tokenizer: Any) -> int:
    alone = [embed(model, tokenizer, [sentence])[0] for sentence in SENTENCES]
    return sum(map(torch.equal, alone, embed(model, tokenizer, SENTENCES)))


@torch.inference_mode()
def main() -> None:
    tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
    print(f"stock: {count_identical(model, tokenizer)} of {len(SENTENCES)} identical")
    slantile.torch.accelerate(model)
    print(f"slantile: {count_identical(model, tokenizer)} of {len(SENTENCES)} identical")
    print(slantile.torch.coverage(model, **tokenizer(SENTENCES[0], return_tensors="pt")))


if __name__ == "__main__":
    main()
