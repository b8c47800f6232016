"""Perplexity and speed."""

import itertools
import math
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_LOGITS_PER_STEP = 256


class Speed(NamedTuple):
    """Tokens a second, while reading the prompt and while writing."""

    prefill: float
    decode: float


@torch.inference_mode()
def perplexity(
    model: Any, sequences: Tensor, on_sequence: Callable[[], None] = lambda: None
) -> float:
    """The perplexity on `sequences` [count, length], each of which is a context of its own."""
    total = 0.0
    for ids in sequences.to(model.device):
        hidden = model.model(input_ids=ids[None, :-1], use_cache=False).last_hidden_state[0]
        steps = (tensor.split(_LOGITS_PER_STEP) for tensor in (hidden, ids[1:]))
        for rows, wanted in zip(*steps, strict=True):
            total += float(
                functional.cross_entropy(model.lm_head(rows).float(), wanted, reduction="sum")
            )
        on_sequence()
    if not total < 700 * sequences[:, 1:].numel():
        raise ValueError(f"{model.name_or_path} has no finite perplexity: its loss is {total}")
    return math.exp(total / sequences[:, 1:].numel())


@torch.inference_mode()
def speed(model: Any, prompt: Tensor, new_tokens: int) -> Speed:
    """Times one `generate`: the prompt [1, length], and the median of the steps that follow."""
    prompt = prompt.to(model.device)
    times = [time.perf_counter()]

    def note_time(_: Tensor, scores: Tensor) -> Tensor:
        scores[0, 0].item()  # This waits for a GPU to finish.
        times.append(time.perf_counter())
        return scores

    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        min_new_tokens=new_tokens + 1,
        max_new_tokens=new_tokens + 1,
        do_sample=False,
        logits_processor=[note_time],
    )
    prefill, *steps = (end - start for start, end in itertools.pairwise(times))
    return Speed(prompt.shape[1] / prefill, 1 / statistics.median(steps))
