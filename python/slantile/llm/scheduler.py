"""Continuous batching: decides which tokens of which sequences go into each step of the decoder.

A token's logits do not depend on how it was batched, so nothing here can change a reply. No clock
or random number steers it, so the same calls of `add`, `cancel` and `step` give the same steps.
"""

import collections
import dataclasses
from collections.abc import Iterable
from typing import Any, Protocol

from slantile.llm.sequence import Sequence

_MOST_RUNNING = 64
_MOST_KEPT = 16
# The tokens of prompts in one step: while nobody waits for a next token, and while somebody does.
_CHUNK, _SHARED_CHUNK = 512, 128
# The oldest prompt gets at least this many of them, however many shorter ones arrive.
_OLDEST_SHARE = 32
_MOST_LOGITS = 2**24
# A shorter prefix is computed again. So is one whose cache is this many times longer than it.
_SHORTEST_PREFIX, _COPY_RATIO = 8, 32


class Cache(Protocol):
    """Dropping the last reference frees it."""

    def __len__(self) -> int: ...
    def truncate(self, size: int) -> None: ...
    def copy(self) -> "Cache": ...


class Decoder(Protocol):
    """With `Cache`, all that the scheduler does to a model."""

    def new_cache(self) -> Any: ...

    def forward(self, batch: list[tuple[Any, list[int], int]]) -> Any:
        """Appends tokens to caches. Returns the logits of the last so many of each, stacked."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    context: int
    vocabulary: int
    cache_tokens: int
    """What all caches may hold together. One sequence alone may take more."""
    row_cost: float | None
    """The time that a second row adds to a step of one, as a share of it. None stops guessing."""

    def room_for(self, tokens: int) -> int:
        """The most room that a cache has once it has held so many tokens. It grows by halves."""
        return min(self.context, tokens * 3 // 2 + 64)

    @property
    def longest(self) -> int:
        """The most tokens of a sequence whose cache stays within the budget."""
        if self.cache_tokens >= self.context:
            return self.context
        return max(0, (self.cache_tokens - 64) * 2 // 3)


@dataclasses.dataclass(eq=False, slots=True)
class _Slot:
    """A cache that holds the first `size` of some tokens, and has never held more than `peak`."""

    cache: Cache
    tokens: list[int]
    size: int = 0
    peak: int = 0


def _common_length(first: list[int], second: list[int], most: int) -> int:
    low, high = 0, min(len(first), len(second), most)
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


class Scheduler:
    """Not for several threads. Sequences start in the order in which they were added."""

    def __init__(self, decoder: Decoder, limits: Limits) -> None:
        self.decoder, self.limits = decoder, limits
        self.waiting: collections.deque[Sequence] = collections.deque()
        self.running: dict[Sequence, _Slot] = {}
        self._kept: list[_Slot] = []  # The caches of finished sequences, the oldest first.

    def __bool__(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def cancel(self, sequence: Sequence) -> None:
        if self.running.pop(sequence, None) is None and sequence in self.waiting:
            self.waiting.remove(sequence)

    def fail(self, error: BaseException) -> None:
        """Ends every sequence with this error, and drops every cache."""
        for sequence in (*self.running, *self.waiting):
            sequence.error = error
        self.waiting.clear()
        self.running.clear()
        self._kept.clear()

    def _room(self, slots: Iterable[_Slot]) -> int:
        return sum(self.limits.room_for(slot.peak) for slot in slots)

    def _drop_kept(self, needed: int, spare: _Slot | None = None) -> bool:
        """Drops kept caches until the others fit beside `needed`. Returns whether they do."""
        excess = needed + self._room(self._kept) - self.limits.cache_tokens
        for slot in [slot for slot in self._kept if slot is not spare] if excess > 0 else ():
            self._kept.remove(slot)
            if (excess := excess - self.limits.room_for(slot.peak)) <= 0:
                break
        return excess <= 0

    def _find_prefix(self, sequence: Sequence) -> tuple[_Slot | None, int, bool]:
        """The cache with the longest start of the sequence, that length, and whether to wait for a
        longer one that is being computed."""
        best, length, coming = None, _SHORTEST_PREFIX - 1, 0
        for slot in (*reversed(self._kept), *self.running.values()):
            common = _common_length(slot.tokens, sequence.tokens, sequence.unscored)
            if common > slot.size and slot not in self._kept:
                coming = max(coming, common)
            common = min(common, slot.size)
            if common > length and common * _COPY_RATIO >= slot.size:
                best, length = slot, common
        length = length if best else 0
        return best, length, coming >= length + 4 * _SHORTEST_PREFIX

    def _start(self, sequence: Sequence, source: _Slot | None, length: int) -> None:
        room_for, taken = self.limits.room_for, self._room(self.running.values())
        peak = len(sequence.tokens)
        cache = None
        if source is not None:
            is_kept = source in self._kept
            # A kept cache is used up if little of it is lost, or if a copy would not fit.
            larger = max(peak, source.size)
            fits = taken + room_for(larger) + is_kept * room_for(source.peak)
            if fits <= self.limits.cache_tokens and not (is_kept and 2 * length >= source.size):
                self._drop_kept(taken + room_for(larger), spare=source)
                cache, peak = source.cache.copy(), larger
            elif is_kept and (
                not self.running or taken + room_for(source.peak) <= self.limits.cache_tokens
            ):
                self._kept.remove(source)
                cache, peak = source.cache, max(peak, source.peak)
        if cache is None:
            cache, length = self.decoder.new_cache(), 0
        elif length < len(cache):
            cache.truncate(length)
        self.running[sequence] = _Slot(cache, sequence.tokens, length, peak)

    def _admit(self) -> None:
        later: list[Sequence] = []
        try:
            while self.waiting and len(self.running) + len(later) < _MOST_RUNNING:
                sequence = self.waiting[0]
                room = self._room(self.running.values()) + self.limits.room_for(
                    len(sequence.tokens)
                )
                if self.running and room > self.limits.cache_tokens:
                    break
                source, length, should_wait = self._find_prefix(sequence)
                if should_wait:
                    later.append(sequence)
                else:
                    self._start(sequence, source, length)
                self.waiting.popleft()
        finally:
            self.waiting.extendleft(reversed(later))

    def _plan(self) -> dict[Sequence, tuple[list[int], list[int]]]:
        """The next tokens of each sequence that takes part in the step, and its guesses."""
        writing: list[tuple[Sequence, _Slot]] = []
        reading: list[tuple[Sequence, _Slot]] = []
        for sequence, slot in self.running.items():
            is_writing = slot.size == len(slot.tokens) - 1
            (writing if is_writing else reading).append((sequence, slot))

        plan = {}
        cost = self.limits.row_cost
        if writing and cost is not None:
            # The more sequences share a step, the cheaper a token is beside a guess.
            cost *= len(writing) / (1 + cost * (len(writing) - 1))
        for sequence, slot in writing:
            most = sequence.end - len(slot.tokens) - 1
            guesses = [] if cost is None else sequence.guesser.guess(most, cost)
            plan[sequence] = slot.tokens[-1:], guesses
            slot.peak = max(slot.peak, len(slot.tokens) + len(guesses))
        if not reading:
            return plan

        left = _SHARED_CHUNK if writing else _CHUNK
        if any(sequence.unscored < len(slot.tokens) - 1 for sequence, slot in reading):
            left = min(left, max(2 * _OLDEST_SHARE, _MOST_LOGITS // self.limits.vocabulary))
        oldest, reserved = reading[0][0], _OLDEST_SHARE
        for sequence, slot in sorted(reading, key=lambda pair: len(pair[1].tokens) - pair[1].size):
            reserved = 0 if sequence is oldest else reserved
            if tokens := slot.tokens[slot.size : slot.size + left - reserved]:
                plan[sequence] = tokens, []
                left -= len(tokens)
        return plan

    def _fit_budget(self) -> None:
        """Makes room for the caches to grow. The youngest sequences go back to wait if they must,
        and their tokens are later computed again."""
        while not self._drop_kept(self._room(self.running.values())) and len(self.running) > 1:
            self.waiting.appendleft(self.running.popitem()[0])

    def step(self) -> list[Sequence]:
        """Runs one batch, and returns the sequences that got logits. Those that have a
        `finish_reason` or an `error` have left the scheduler."""
        if self.waiting:
            self._admit()
        plan = self._plan()
        if self._kept or len(self.running) > 1:
            self._fit_budget()

        members, batch = [], []
        for sequence, (tokens, guesses) in plan.items():
            if (slot := self.running.get(sequence)) is not None:
                fed = tokens + guesses
                members.append((sequence, slot, guesses))
                batch.append((slot.cache, fed, max(0, slot.size + len(fed) - sequence.unscored)))
        logits = self.decoder.forward(batch) if batch else []

        advanced, row = [], 0
        for (sequence, slot, guesses), (_, fed, rows) in zip(members, batch, strict=True):
            slot.size += len(fed)
            if rows:
                self._read(sequence, slot, logits, range(row, row + rows), guesses)
                advanced.append(sequence)
                row += rows
        return advanced

    def _read(
        self, sequence: Sequence, slot: _Slot, logits: Any, rows: range, guesses: list[int]
    ) -> None:
        try:
            sequence.read(logits, rows, guesses)
        except ValueError as error:  # One sequence's NaN must not end the others.
            sequence.error = error
            del self.running[sequence]
            return
        if slot.size > sequence.unscored:
            slot.size = sequence.unscored
            slot.cache.truncate(slot.size)
        if sequence.finish_reason:
            self._kept.append(self.running.pop(sequence))
            del self._kept[:-_MOST_KEPT]
