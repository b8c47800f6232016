"""Sequences of tokens: from a text file, or sampled from the model itself."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

_FEWEST_TOKENS = 16
# No tokenizer averages this many characters a token, so only that much of a text is tokenised.
_CHARACTERS_PER_TOKEN = 12
_LARGEST_BATCH = 64
_CACHE_BYTES = 1 << 30
# A sample starts with one of the first tokens of the vocabulary, which are the common ones.
_FIRST_TOKENS = 8192


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    if not text.strip():
        raise ValueError(f"{path} is empty; expected text")
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it holds zero bytes, as UTF-16 does")
    return text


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
    piece = length * _CHARACTERS_PER_TOKEN
    if len(text) > count * piece:
        starts = (len(text) // count * index for index in range(count))
        text = "".join(text[start : start + piece] for start in starts)
    ids = tokenizer(
        text, add_special_tokens=False, split_special_tokens=True, verbose=False
    ).input_ids
    opening = _opening(tokenizer)
    width = min(length - len(opening), len(ids))
    if len(ids) < _FEWEST_TOKENS:
        raise ValueError(f"{path} has {len(ids)} tokens; expected at least {_FEWEST_TOKENS}")
    count = min(count, len(ids) // width)
    starts = (len(ids) // count * index for index in range(count))
    return torch.tensor([opening + ids[start : start + width] for start in starts])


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
