"""Sequences of tokens: from a text file, or sampled from the model itself."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from slantile._text import spread_sequences

_LARGEST_BATCH = 64
_CACHE_BYTES = 1 << 30
# A sample starts with one of the first tokens of the vocabulary, which are the common ones.
_FIRST_TOKENS = 8192


def longest_sequence(config: Any, wanted: int) -> int:
    return int(min(wanted, config.max_position_embeddings))


def _opening(tokenizer: Any) -> list[int]:
    """The BOS token in a list, if the tokenizer puts it before any text, or else an empty list."""
    first = tokenizer("a").input_ids[:1]
    return list(first) if first == [tokenizer.bos_token_id] else []


def check_vocabulary(ids: Tensor, config: Any) -> Tensor:
    if (largest := int(ids.max())) >= config.vocab_size:
        raise ValueError(
            f"the tokenizer gives token {largest}, but the model has {config.vocab_size}"
        )
    return ids


def sequences(text: str, path: Path, tokenizer: Any, count: int, length: int) -> Tensor:
    """At most [count, length] tokens, from places spread evenly over a text, none of them twice."""

    def encode(part: str) -> list[int]:
        found = tokenizer(part, add_special_tokens=False, split_special_tokens=True, verbose=False)
        return list(found.input_ids)

    return torch.tensor(spread_sequences(text, path, encode, _opening(tokenizer), count, length))


def sample(
    model: Any,
    tokenizer: Any,
    count: int,
    length: int,
    generator: torch.Generator,
    on_tokens: Callable[[int], None],
) -> Tensor:
    """[count, length] tokens that the model writes at temperature 1, each from a random start."""
    attention = model.model.layers[0].self_attn
    cached = 2 * 4 * attention.k_proj.out_features * model.config.num_hidden_layers * length
    batch = max(1, min(_LARGEST_BATCH, _CACHE_BYTES // cached))
    vocabulary = min(_FIRST_TOKENS, len(tokenizer), model.config.vocab_size)
    firsts = torch.randint(vocabulary, (count, 1), generator=generator)
    opening = torch.tensor(_opening(tokenizer), dtype=torch.long).expand(count, -1)

    def draw(_: Tensor, scores: Tensor) -> Tensor:
        totals = scores.softmax(-1).cumsum(-1)
        if not totals[:, -1].isfinite().all():
            raise ValueError(f"{model.name_or_path} gives NaN or Inf; expected finite weights")
        uniform = torch.rand(len(scores), 1, generator=generator).to(totals)
        chosen = torch.searchsorted(totals, uniform * totals[:, -1:])
        on_tokens(len(scores))
        return torch.zeros_like(scores).scatter_(1, chosen, 1.0)

    # The model's own settings would make the text less varied, and stop at the first end token.
    model.generation_config = transformers.GenerationConfig()
    rows = [
        model.generate(
            prompts.to(model.device),
            attention_mask=torch.ones_like(prompts, device=model.device),
            max_length=length,
            logits_processor=[draw],
        ).cpu()
        for prompts in torch.cat([opening, firsts], 1).split(batch)
    ]
    return torch.cat(rows)
