"""How fast a transformers model runs."""

import itertools
import statistics
import time
import types
from typing import Any

import torch
from torch import Tensor

from slantile.llm.evaluation import Speed


@torch.inference_mode()
def speed(model: Any, prompt: Tensor, new_tokens: int) -> Speed:
    """Times one `generate`: the prompt [1, length], and the median of the steps that follow."""
    prompt = prompt.to(model.device)
    # A streamer gets the prompt and then each token, once a GPU has finished with it. A logits
    # processor, such as that of `min_new_tokens`, would add to the time of every step.
    times: list[float] = []
    clock = types.SimpleNamespace(put=lambda _: times.append(time.perf_counter()), end=lambda: None)
    model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        max_new_tokens=new_tokens + 1,
        eos_token_id=None,
        do_sample=False,
        streamer=clock,
    )
    prefill, *steps = (end - start for start, end in itertools.pairwise(times))
    return Speed(prompt.shape[1] / prefill, 1 / statistics.median(steps))
