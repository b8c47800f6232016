"""Text in and text out, on the scheduler."""

import dataclasses
import functools
import numbers
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from slantile import _architectures
from slantile.llm.scheduler import Limits, Scheduler
from slantile.llm.sequence import Options, Reply, Sequence
from slantile.llm.tokenizer import Message, Tokenizer

Prompt = str | list[Message] | list[int]

# About what a row adds to a step of one, on the safe side. With experts it reads more weights.
_ROW_COST, _EXPERT_ROW_COST = 0.12, 0.43


class TextModel:
    """Gives text to a model that has these attributes. `decoder` is a `scheduler.Decoder`."""

    folder: Path
    description: _architectures.Model
    context: int
    dtype: Any
    decoder: Any
    has_stable_bits = True
    """Whether a token's logits are the same in any batch. If not, guessing could change a reply."""

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self.folder)

    def new_seed(self) -> int:
        """A seed for a call that gives none. JSON readers keep 53 bits of a number."""
        return int.from_bytes(os.urandom(6), "big")

    def generate(
        self,
        prompts: Iterable[Prompt] | Prompt,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        stop: str | Iterable[str] = (),
        logprobs: int | None = None,
    ) -> list[Reply]:
        """A reply to each prompt: a string to continue, a list of chat messages, or one of tokens.

        They are written together, and each is what it would be alone.
        """
        sampling = {"temperature": temperature, "top_p": top_p, "top_k": top_k, "seed": seed}
        return Session(self).generate(
            prompts, max_tokens=max_tokens, stop=stop, logprobs=logprobs, **sampling
        )

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Reply]:
        """One reply in pieces, as it is written. It takes `generate`'s options."""
        return Session(self).stream(prompt, **options)


class Session:
    """Generates as the model does, but keeps its latest caches, so that a prompt that starts like
    an earlier one is read from where they differ. It is for one thread at a time."""

    def __init__(self, model: TextModel, *, cache_bytes: int = 2**30, guess: bool = True) -> None:
        self.model, shape = model, model.description
        width = 4 if "32" in str(model.dtype) else 2
        token_bytes = 2 * len(shape.blocks) * shape.key_heads * shape.head_dim * width
        cost = _EXPERT_ROW_COST if any(block.router for block in shape.blocks) else _ROW_COST
        self.limits = Limits(
            context=model.context,
            vocabulary=shape.vocabulary,
            cache_tokens=cache_bytes // token_bytes,
            row_cost=cost if guess and model.has_stable_bits else None,
        )
        self.scheduler = Scheduler(model.decoder, self.limits)

    def tokens_of(self, prompt: Prompt) -> list[int]:
        items: Any = prompt
        if isinstance(prompt, str):
            tokens = self.model.tokenizer.encode(prompt)
        elif not isinstance(prompt, list | tuple):
            raise TypeError(
                f"a prompt is {type(prompt).__name__}; expected a str, or messages or tokens"
            )
        elif all(isinstance(item, numbers.Integral) for item in items):
            tokens = list(map(int, items))
        else:
            tokens = self.model.tokenizer.encode_chat(items)
        if not tokens:
            raise ValueError("the prompt is empty")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < self.limits.vocabulary:
                raise ValueError(
                    f"the prompt has the token {token}, but the model has {self.limits.vocabulary}"
                )
        return tokens

    def encode(self, prompt: Prompt) -> list[int]:
        """The tokens of a prompt that leaves room for a reply."""
        if len(tokens := self.tokens_of(prompt)) >= (context := self.limits.context):
            raise ValueError(f"the prompt has {len(tokens)} tokens; expected fewer than {context}")
        return tokens

    def _sequences(self, prompts: Iterable[Prompt], given: dict[str, Any]) -> list[Sequence]:
        stop, seed = given.pop("stop", None) or (), given.pop("seed", None)
        options = Options(stop=(stop,) if isinstance(stop, str) else tuple(stop), **given)
        options = dataclasses.replace(options, seed=self.model.new_seed() if seed is None else seed)
        sequences, context = [], self.limits.context
        for prompt in prompts:
            tokens = self.encode(prompt)
            sequences.append(Sequence(self.model.tokenizer, tokens, options, context))
        return sequences

    def _step_for(self, sequence: Sequence) -> None:
        """Runs one step, unless the sequence has ended."""
        if not (sequence.error or sequence.finish_reason):
            try:
                self.scheduler.step()
            except BaseException as error:  # Ctrl-C can stop a step anywhere.
                self.scheduler.fail(error)
                raise
        if sequence.error:
            raise sequence.error

    def _in_order(self, sequences: list[Sequence], in_pieces: bool) -> Iterator[Reply]:
        try:
            for sequence in sequences:
                self.scheduler.add(sequence)
            for sequence in sequences:
                taken, has_ended = sequence.prompt_length, False
                while not has_ended:
                    self._step_for(sequence)
                    has_ended = sequence.finish_reason is not None
                    if has_ended or (in_pieces and len(sequence.tokens) > taken):
                        taken = len(sequence.tokens)
                        yield sequence.take()
        finally:
            for sequence in sequences:
                self.scheduler.cancel(sequence)

    def replies(self, prompts: Iterable[Prompt], **options: Any) -> Iterator[Reply]:
        """`generate`'s replies in order, each as soon as it is finished."""
        return self._in_order(self._sequences(prompts, options), in_pieces=False)

    def generate(self, prompts: Iterable[Prompt] | Prompt, **options: Any) -> list[Reply]:
        items: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
        is_one = bool(items) and not isinstance(items[0], str | list | tuple)
        return list(self.replies([items] if is_one else items, **options))

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[Reply]:
        return self._in_order(self._sequences([prompt], options), in_pieces=True)
