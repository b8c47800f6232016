"""How well a model predicts a text, how far it is from another, and how fast it runs."""

import dataclasses
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

TOKENS_PER_STEP = 256

# A Predictor takes a sequence of tokens, and yields the logits of TOKENS_PER_STEP at a time.
Predictor = Callable[[Tensor], Iterator[Tensor]]


class Speed(NamedTuple):
    """Tokens a second, while reading the prompt and while writing."""

    prefill: float
    decode: float


@dataclasses.dataclass
class _Totals:
    loss: float = 0.0
    divergence: float = 0.0
    same_top: int = 0

    def add(self, logs: Tensor, wanted: Tensor, reference: Tensor | None) -> None:
        """`logs` and `reference` are log-probabilities, [tokens, vocabulary]."""
        self.loss -= float(logs.gather(1, wanted.to(logs.device)[:, None]).double().sum())
        if reference is not None:
            terms = (reference - logs).mul_(reference.exp())
            self.divergence += float(terms.sum(1).double().sum())
            self.same_top += int((logs.argmax(1) == reference.argmax(1)).sum())


def predictor(model: Any) -> Predictor:
    def logits(ids: Tensor) -> Iterator[Tensor]:
        cache = None
        for step in ids.to(model.device).split(TOKENS_PER_STEP):
            output = model(step[None], past_key_values=cache, use_cache=True, return_dict=True)
            cache = output.past_key_values
            yield output.logits[0]

    return logits


@torch.inference_mode()
def compare(
    predictors: Mapping[str, Predictor],
    sequences: Tensor,
    reference: str | None = None,
    on_sequence: Callable[[], None] = lambda: None,
) -> dict[str, dict[str, float]]:
    """Each model's figures on `sequences` [count, length], each of which is a context of its own.

    Every model has a `perplexity`. With a `reference`, the others also have `kl_divergence`, the
    mean of KL(reference, model) in nats, and `same_top_token`, a share. The models advance
    together, so only one step's logits exist at a time.
    """
    totals = {label: _Totals() for label in predictors}
    for ids in sequences:
        streams = {label: predict(ids[:-1]) for label, predict in predictors.items()}
        for wanted in ids[1:].split(TOKENS_PER_STEP):
            exact = None if reference is None else next(streams[reference]).float().log_softmax(1)
            for label, stream in streams.items():
                if exact is not None and label == reference:
                    totals[label].add(exact, wanted, None)
                else:
                    totals[label].add(next(stream).float().log_softmax(1), wanted, exact)
        on_sequence()

    count, figures = sequences[:, 1:].numel(), {}
    for label, total in totals.items():
        if not total.loss < 700 * count:
            raise ValueError(
                f"the {label} model has no finite perplexity: its loss is {total.loss}"
            )
        figures[label] = {"perplexity": math.exp(total.loss / count)}
        if reference not in (None, label):
            figures[label]["kl_divergence"] = total.divergence / count
            figures[label]["same_top_token"] = total.same_top / count
    return figures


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
