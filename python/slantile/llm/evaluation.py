"""How well a model predicts a text, how far it is from another, and how fast it runs."""

import dataclasses
import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import slantile as st
from slantile._text import spread_sequences
from slantile.llm.scheduler import Decoder
from slantile.llm.sequence import Logits
from slantile.llm.tokenizer import Tokenizer

TOKENS_PER_STEP = 256

# A Predictor takes a sequence of tokens, and yields the logits of TOKENS_PER_STEP at a time.
Predictor = Callable[[list[int]], Iterator[Logits]]


class Speed(NamedTuple):
    """Tokens a second, while reading the prompt and while writing."""

    prefill: float
    decode: float


@dataclasses.dataclass
class _Totals:
    loss: float = 0.0
    divergence: float = 0.0
    same_top: int = 0

    def add(self, logs: Any, wanted: list[int], reference: Any) -> None:
        """`logs` and `reference` are log-probabilities, [tokens, vocabulary]."""
        self.loss -= math.fsum(logs[np.arange(len(wanted)), wanted].tolist())
        if reference is not None:
            for exact, row in zip(reference, logs, strict=True):
                self.divergence += float((np.exp(exact) * (exact - row)).sum())
            self.same_top += int((logs.argmax(1) == reference.argmax(1)).sum())


def sequences(
    text: str, path: Path, tokenizer: Tokenizer, count: int, length: int
) -> list[list[int]]:
    plain = functools.partial(tokenizer.encode, add_special_tokens=False, split_special_tokens=True)
    return spread_sequences(text, path, plain, tokenizer.opening, count, length)


def _steps(ids: list[int]) -> list[list[int]]:
    return [ids[start : start + TOKENS_PER_STEP] for start in range(0, len(ids), TOKENS_PER_STEP)]


def predictor(decoder: Decoder) -> Predictor:
    def logits(ids: list[int]) -> Iterator[Logits]:
        cache = decoder.new_cache()
        for step in _steps(ids):
            yield decoder.forward([(cache, step, len(step))])

    return logits


def compare(
    predictors: Mapping[str, Predictor],
    sequences: list[list[int]],
    reference: str | None = None,
    on_sequence: Callable[[], None] = lambda: None,
) -> dict[str, dict[str, float]]:
    """Each model's figures on `sequences`, each of which is a context of its own.

    Every model has a `perplexity`. With a `reference`, the others also have `kl_divergence`, the
    mean of KL(reference, model) in nats, and `same_top_token`, a share. The models advance
    together, so only one step's logits exist at a time.
    """
    totals = {label: _Totals() for label in predictors}
    for ids in sequences:
        streams = {label: predict(ids[:-1]) for label, predict in predictors.items()}
        for wanted in _steps(ids[1:]):
            exact = None if reference is None else st.log_softmax(next(streams[reference]))
            for label, stream in streams.items():
                if label == reference:
                    totals[label].add(exact, wanted, None)
                else:
                    totals[label].add(st.log_softmax(next(stream)), wanted, exact)
        on_sequence()

    count, figures = sum(len(ids) - 1 for ids in sequences), {}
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


def speed(decoder: Decoder, prompt: list[int], new_tokens: int) -> Speed:
    """Times the prompt, and the median of the greedy steps that follow it."""
    cache, fed, times = decoder.new_cache(), prompt, []
    for _ in range(new_tokens + 1):
        start = time.perf_counter()
        fed = [int(decoder.forward([(cache, fed, 1)])[0].argmax())]
        times.append(time.perf_counter() - start)
    return Speed(len(prompt) / times[0], 1 / statistics.median(times[1:]))
