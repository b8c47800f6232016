"""Times the contenders of a case against each other.

A machine's speed drifts within seconds, so every round takes one sample of each contender and of
each ceiling, and the figures are medians over the rounds.
"""

import contextlib
import dataclasses
import gc
import itertools
import math
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import slantile as st
from slantile.bench.case import Case, Ceiling, CeilingTiming, Contender, Result, Timing

# Calls shorter than a sample are timed in batches. When every contender is slantile, no other
# library's workers must be waited for, so samples can be shorter and alternate more often.
_SAMPLE_SECONDS = 0.03
_OWN_SAMPLE_SECONDS = 0.004
_MANY_SAMPLE_SECONDS = 0.001
_MANY_WARMING_SECONDS = 0.003
# Shorter calls are warmed up before each sample, or waking the workers would show in their time.
_COLD_SECONDS = 0.03
_CEILING_SECONDS = 0.02, 0.25
_LONGEST_SPIN_SECONDS = 0.5
_MOST_ROUNDS = 101
_PREVIEW_SAMPLES = 4
# A peer that is _SLOW_FACTOR times slower than the best peer is timed only once if its call takes
# over _SLOW_SECONDS, and only on the preview if its call would take over _SKIPPED_SECONDS.
_SLOW_FACTOR = 3
_SLOW_SECONDS = 0.2
_SKIPPED_SECONDS = 3.0


def _is_running(task: Path) -> bool:
    try:
        return (task / "stat").read_bytes().rpartition(b") ")[2].startswith(b"R")
    except OSError:  # the thread has just ended
        return False


def _wait_for_idle_workers() -> None:
    """A library's workers spin for a while after a call, on the cores that the next one needs."""
    own = str(threading.get_native_id())
    others = [task for task in Path("/proc/self/task").glob("*") if task.name != own]
    deadline = time.perf_counter() + _LONGEST_SPIN_SECONDS
    while any(map(_is_running, others)) and time.perf_counter() < deadline:
        pass


@contextlib.contextmanager
def _on_threads(count: int | None) -> Iterator[None]:
    before = st.get_num_threads()
    st.set_num_threads(count or before)
    try:
        yield
    finally:
        st.set_num_threads(before)


@contextlib.contextmanager
def _gc_disabled() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _sample_ceiling(ceiling: Ceiling, seconds: float, timing: CeilingTiming) -> None:
    start, used = time.perf_counter(), time.process_time()
    timing.samples.append(ceiling.sample(seconds))
    cores = (time.process_time() - used) / (time.perf_counter() - start)
    if ceiling.uses_threads:
        timing.core_shares.append(cores / st.get_num_threads())


@dataclasses.dataclass
class Timer:
    """A case is timed for at least `seconds`, and for at least `rounds` rounds."""

    seconds: float
    rounds: int
    show: Callable[[str], None] = lambda _status: None
    _turns: Iterator[int] = dataclasses.field(default_factory=itertools.count, init=False)
    _pool: str = dataclasses.field(default="", init=False)

    def time(self, case: Case) -> Result:
        timings = self._preview(case)
        first = {
            each.name: self._check(case, each)
            for each in case.contenders
            if each.name not in timings
        }
        timings |= first
        best = max(
            (first[each.name].rate for each in case.contenders[1:] if each.name in first), default=0
        )
        active = []
        for contender in case.contenders:
            timing = timings[contender.name]
            if timing.note:
                continue
            if (
                not timing.ours
                and timing.seconds > _SLOW_SECONDS
                and timing.rate * _SLOW_FACTOR < best
            ):
                timing.note = "timed once"
            else:
                active.append((contender, timing))
        return Result(
            [timings[each.name] for each in case.contenders],
            case.unit,
            self._interleave(case, active),
            case.facts,
        )

    def time_many(self, cases: dict[str, Case]) -> list[Result]:
        """Times small cases that have the same contenders, by their labels. In each round a library
        runs all of them before the next takes over, so its workers are waited for only once."""
        results = [Result([], case.unit, label=label) for label, case in cases.items()]
        pairs = list(zip(cases.values(), results, strict=True))
        libraries = len(pairs[0][0].contenders)
        for done, index in itertools.product(range(self.rounds), range(libraries)):
            self.show(f"round {done + 1}")
            for case, result in pairs:
                each = case.contenders[index]
                if done == 0:
                    first = self._sample(each, math.inf, 0)
                    result.timings.append(Timing(each.name, each.ours, case.work, 0, [first]))
                samples = result.timings[index].samples
                if (expected := min(samples)) < _SLOW_SECONDS:
                    # The last level of cache takes several calls to keep a case's operands.
                    self._sample(each, expected, min(6 * expected, _MANY_WARMING_SECONDS))
                    samples.append(self._sample(each, expected, _MANY_SAMPLE_SECONDS))
        for case, result in pairs:
            result.subject.error = case.check(case.contenders[0].run(0), 0)
            for timing in result.timings:
                timing.samples[:] = timing.samples[1:] or timing.samples
        self._pool = "reference"
        return results

    def _switch_pool(self, pool: str) -> None:
        if pool != self._pool:
            _wait_for_idle_workers()
        self._pool = pool

    def _check(self, case: Case, contender: Contender) -> Timing:
        """Makes the contender's first call, which checks its result and warms it up."""
        self.show(f"checking {contender.name}")
        _wait_for_idle_workers()
        turn = next(self._turns)
        with _on_threads(contender.threads):
            start = time.perf_counter()
            result = contender.run(turn)
            seconds = time.perf_counter() - start
        error = (contender.check or case.check)(result, turn)
        self._pool = "reference"
        return Timing(contender.name, contender.ours, contender.work or case.work, error, [seconds])

    def _preview(self, case: Case) -> dict[str, Timing]:
        """Returns the peers that are too slow to run at full size, timed on the preview."""
        if case.preview is None:
            return {}
        peers = []
        for contender in case.preview.contenders[1:]:
            timing = self._check(case.preview, contender)
            # The best of a few samples counts, so that one slow start cannot exclude a fast peer.
            while len(timing.samples) < _PREVIEW_SAMPLES and timing.samples[-1] < _SLOW_SECONDS:
                timing.samples.append(self._sample(contender, timing.samples[-1], _SAMPLE_SECONDS))
            timing.samples[:] = [min(timing.samples)]
            timing.note = "too slow: timed on a small job"
            peers.append(timing)
        best = max((peer.rate for peer in peers), default=0)
        return {
            peer.name: peer
            for peer in peers
            if peer.rate * _SLOW_FACTOR < best and case.work / peer.rate / 1e9 > _SKIPPED_SECONDS
        }

    def _sample(self, contender: Contender, expected: float, seconds: float) -> float:
        self._switch_pool("slantile" if contender.ours else contender.name)
        run = contender.run
        calls = max(int(seconds / expected), 1)
        with _on_threads(contender.threads), _gc_disabled():
            if expected < _COLD_SECONDS:
                for turn in itertools.islice(self._turns, calls // 4 + 1):
                    run(turn)
            turns = list(itertools.islice(self._turns, calls))
            start = time.perf_counter()
            for turn in turns:
                run(turn)
            return (time.perf_counter() - start) / calls

    def _interleave(
        self, case: Case, active: list[tuple[Contender, Timing]]
    ) -> list[CeilingTiming]:
        ceilings = {
            ceiling: CeilingTiming(ceiling.name, ceiling.unit, demand, [])
            for ceiling, demand in case.ceilings.items()
        }
        shortest, longest = _CEILING_SECONDS
        ceiling_seconds = min(max(active[0][1].seconds / 2, shortest), longest)
        all_ours = all(contender.ours for contender, _ in active)
        seconds = _OWN_SAMPLE_SECONDS if all_ours else _SAMPLE_SECONDS
        start = time.perf_counter()
        for done in range(max(_MOST_ROUNDS, self.rounds)):
            if done >= self.rounds and time.perf_counter() - start > self.seconds:
                break
            self.show(f"round {done + 1}")
            for contender, timing in active:
                timing.samples.append(self._sample(contender, timing.samples[-1], seconds))
                if contender is case.contenders[0]:
                    for ceiling, rates in ceilings.items():
                        _sample_ceiling(ceiling, ceiling_seconds, rates)
        for _, timing in active:
            del timing.samples[0]
        return list(ceilings.values())
