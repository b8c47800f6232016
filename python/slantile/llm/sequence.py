"""One prompt and its reply: sampling, log-probabilities, and when to stop."""

import dataclasses
import math
import numbers
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slantile import _core
from slantile.llm.guessing import Guesser
from slantile.llm.tokenizer import TextStream, Tokenizer

Logits = NDArray[np.float32]


def _check(name: str, value: Any, kind: type, least: float, most: float, expected: str) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not least <= value <= most:  # type: ignore[operator]
        raise ValueError(f"{name} is {value!r}; expected {expected}")


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    max_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    """How many of the likeliest tokens to report beside each of the reply's."""
    score_prompt: bool = False

    def __post_init__(self) -> None:
        whole, real, large = numbers.Integral, numbers.Real, 2**63 - 1
        _check("max_tokens", self.max_tokens, whole, 0, large, "a whole number, 0 or more")
        _check("temperature", self.temperature, real, 0, large, "0 or more")
        _check("top_p", self.top_p, real, math.ulp(0), 1, "more than 0 and at most 1")
        _check("top_k", self.top_k, whole, 0, large, "a whole number, or 0 for all tokens")
        _check("seed", self.seed, whole, -(2**63), 2**64 - 1, "a 64-bit whole number")
        if self.logprobs is not None:
            _check("logprobs", self.logprobs, whole, 0, large, "None or a whole number")
        if not all(isinstance(text, str) and text for text in self.stop):
            raise ValueError(f"stop is {self.stop!r}; expected strings that are not empty")


class Logprob(NamedTuple):
    """A token's log-probability under the model, before temperature, top-k and top-p."""

    token: int
    logprob: float
    top: list[tuple[int, float]]


@dataclasses.dataclass
class Reply:
    """A reply, or in a stream what has been added to it."""

    text: str = ""
    tokens: list[int] = dataclasses.field(default_factory=list)
    finish_reason: str | None = None
    """"stop" or "length" at the end, and None before it."""
    seed: int = 0
    logprobs: list[Logprob] = dataclasses.field(default_factory=list)
    prompt_logprobs: list[Logprob] = dataclasses.field(default_factory=list)


def _score(logits: Logits, token: int, count: int) -> Logprob:
    row: Any = _core.log_softmax(logits)
    if math.isnan(logprob := float(row[token])):
        raise ValueError("the logits hold NaN or Inf")
    if count == 0:
        return Logprob(token, logprob, [])
    # Equal values are ranked by token, which no partition promises.
    least = row.max() if count == 1 else np.partition(row, -min(count, len(row)))[-count:].min()
    found = np.flatnonzero(row >= least)
    found = found[np.argsort(-row[found], kind="stable")[:count]]
    return Logprob(token, logprob, list(zip(found.tolist(), row[found].tolist(), strict=True)))


class Sequence:
    """Takes the logits of its tokens, in order, and grows until `finish_reason` is set."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], options: Options, longest: int):
        self.tokens = list(prompt)
        self.prompt_length = len(prompt)
        self.end = min(len(prompt) + options.max_tokens, longest)
        self.options = options
        self.finish_reason: str | None = None
        self.error: BaseException | None = None
        self.unscored = 0 if options.score_prompt else len(prompt) - 1
        """The first position whose logits are still needed."""
        self.guesser = Guesser(prompt)
        self._tokenizer = tokenizer
        self._stream = TextStream(tokenizer, prompt)
        self._stops = options.stop + tokenizer.stop_strings
        self._held = ""
        self._seed = int(options.seed) % 2**64
        self._new = Reply(seed=options.seed)

    @property
    def has_started(self) -> bool:
        return len(self.tokens) > self.prompt_length

    def take(self) -> Reply:
        """What has been added since the last call."""
        new, self._new = self._new, Reply(seed=self.options.seed)
        new.finish_reason = self.finish_reason
        return new

    def read(self, logits: Logits, rows: range, guesses: list[int]) -> None:
        """Reads these rows, which are of position `unscored` on, up to the first wrong guess."""
        options, tokens, expected = self.options, self.tokens, iter(guesses)
        for index in rows:
            row = logits[index]
            self.unscored += 1
            if self.unscored < self.prompt_length:
                scored = _score(row, tokens[self.unscored], options.logprobs or 0)
                self._new.prompt_logprobs.append(scored)
                continue
            if len(tokens) >= self.end:
                self.finish_reason = "length"
                return
            token = _core.sample(
                row,
                len(tokens),
                temperature=options.temperature,
                top_k=options.top_k,
                top_p=options.top_p,
                seed=self._seed,
            )
            if options.logprobs is not None:
                self._new.logprobs.append(_score(row, token, options.logprobs))
            self._append(token)
            if self.finish_reason or token != next(expected, None):
                return

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        self._new.tokens.append(token)
        self.guesser.push(token)
        text = self._held
        if token in self._tokenizer.stop_tokens:
            self.finish_reason = "stop"
        else:
            text += self._stream.push(token)
            if len(self.tokens) >= self.end:
                self.finish_reason = "length"
        whole = text + self._stream.pending
        if self._stops and (found := [whole.find(stop) for stop in self._stops if stop in whole]):
            text, self.finish_reason = whole[: min(found)], "stop"
        elif self.finish_reason:
            text = whole
        elif self._stops:
            text = self._hold_back(text)
        self._new.text += text

    def _hold_back(self, text: str) -> str:
        """Keeps the end of the text for later, if it may be the start of a stop string."""
        cut = 0
        while cut < len(text) and not any(stop.startswith(text[cut:]) for stop in self._stops):
            cut += 1
        self._held = text[cut:]
        return text[:cut]
