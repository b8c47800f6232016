"""How fast a transformers model runs."""

import itertools
import statistics
import time
from typing import Any

import torch
from torch import Tensor

from slantile.llm.evaluation import Speed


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
        eos_token_id=None,  # `min_new_tokens` would search the vocabulary at every step.
        max_new_tokens=new_tokens + 1,
        do_sample=False,
        logits_processor=[note_time],
    )
    prefill, *steps = (end - start for start, end in itertools.pairwise(times))
    return Speed(prompt.shape[1] / prefill, 1 / statistics.median(steps))
