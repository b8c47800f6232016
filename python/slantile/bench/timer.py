"""Times the contenders of a case against each other.

A machine's speed drifts within seconds, so every round takes one sample of each contender and of
each ceiling, and the figures are medians over the rounds.
"""

import contextlib
import dataclasses
import gc
import itertools
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import slantile as st
from slantile.bench.case import Case, Ceiling, CeilingTiming, Contender, Result, Timing

# Shorter calls are timed in batches. Between contenders of ours there are no workers to wait for,
# so they can take turns more often.
_SAMPLE_SECONDS = 0.03
_OWN_SAMPLE_SECONDS = 0.004
_COLD_SECONDS = 0.03  # shorter calls would feel sleeping workers and flushed caches
_CEILING_SECONDS = 0.02, 0.25
_LONGEST_SPIN_SECONDS = 0.5
_MOST_ROUNDS = 101
_PREVIEW_SAMPLES = 4
# A peer is left out of the rounds if it is this many times slower than the best peer and its call
# takes longer than the first limit, and out of the case itself if it would pass the second.
_HOPELESS = 3
_SLOW_SECONDS = 0.2
_UNBEARABLE_SECONDS = 3.0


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
def _without_collections() -> Iterator[None]:
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def _sample_ceiling(ceiling: Ceiling, seconds: float, timing: CeilingTiming) -> None:
    start, used = time.perf_counter(), time.process_time()
    timing.samples.append(ceiling.sample(seconds))
    cores = (time.process_time() - used) / (time.perf_counter() - start)
    timing.core_shares.append(cores / st.get_num_threads())


@dataclasses.dataclass
class Timer:
    seconds: float  # rounds go on for this long...
    rounds: int  # ...and are at least this many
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
        racing = []
        for contender in case.contenders:
            timing = timings[contender.name]
            if timing.note:
                continue
            if (
                not timing.ours
                and timing.seconds > _SLOW_SECONDS
                and timing.rate * _HOPELESS < best
            ):
                timing.note = "timed once"
            else:
                racing.append((contender, timing))
        return Result(
            [timings[each.name] for each in case.contenders],
            case.unit,
            self._race(case, racing),
            case.targets,
            case.facts,
        )

    def _hand_cores_to(self, pool: str) -> None:
        if pool != self._pool:
            _wait_for_idle_workers()
        self._pool = pool

    def _check(self, case: Case, contender: Contender) -> Timing:
        """The first call, which also warms up."""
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
        """The peers that are not worth running at full size, with their rates at a small one."""
        if case.preview is None:
            return {}
        peers = []
        for contender in case.preview.contenders[1:]:
            timing = self._check(case.preview, contender)
            # Set-up, or workers that are slow to wake, must not cost the best peer its place.
            while len(timing.samples) < _PREVIEW_SAMPLES and timing.samples[-1] < _SLOW_SECONDS:
                timing.samples.append(self._sample(contender, timing.samples[-1], _SAMPLE_SECONDS))
            timing.samples[:] = [min(timing.samples)]
            timing.note = "too slow: timed on a small job"
            peers.append(timing)
        best = max((peer.rate for peer in peers), default=0)
        return {
            peer.name: peer
            for peer in peers
            if peer.rate * _HOPELESS < best and case.work / peer.rate / 1e9 > _UNBEARABLE_SECONDS
        }

    def _sample(self, contender: Contender, expected: float, seconds: float) -> float:
        self._hand_cores_to("slantile" if contender.ours else contender.name)
        run = contender.run
        calls = max(int(seconds / expected), 1)
        with _on_threads(contender.threads), _without_collections():
            if expected < _COLD_SECONDS:
                for turn in itertools.islice(self._turns, calls // 4 + 1):
                    run(turn)
            turns = list(itertools.islice(self._turns, calls))
            start = time.perf_counter()
            for turn in turns:
                run(turn)
            return (time.perf_counter() - start) / calls

    def _race(self, case: Case, racing: list[tuple[Contender, Timing]]) -> list[CeilingTiming]:
        ceilings = {
            ceiling: CeilingTiming(ceiling.name, ceiling.unit, demand, [])
            for ceiling, demand in case.ceilings.items()
        }
        shortest, longest = _CEILING_SECONDS
        ceiling_seconds = min(max(racing[0][1].seconds / 2, shortest), longest)
        all_ours = all(contender.ours for contender, _ in racing)
        seconds = _OWN_SAMPLE_SECONDS if all_ours else _SAMPLE_SECONDS
        start = time.perf_counter()
        for done in range(max(_MOST_ROUNDS, self.rounds)):
            if done >= self.rounds and time.perf_counter() - start > self.seconds:
                break
            self.show(f"round {done + 1}")
            for contender, timing in racing:
                timing.samples.append(self._sample(contender, timing.samples[-1], seconds))
                if contender is case.contenders[0]:
                    for ceiling, rates in ceilings.items():
                        _sample_ceiling(ceiling, ceiling_seconds, rates)
        for _, timing in racing:
            del timing.samples[0]
        return list(ceilings.values())
