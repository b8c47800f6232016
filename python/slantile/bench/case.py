"""The comparisons that a suite defines, and the results of timing them."""

import dataclasses
import statistics
from collections.abc import Callable
from typing import Any

BEST_PEER = "best peer"
_LEAST_CORE_SHARE = 0.8


@dataclasses.dataclass(frozen=True)
class Ceiling:
    """A limit of the hardware. `sample(seconds)` measures its rate, for about that long."""

    name: str
    unit: str
    sample: Callable[[float], float]
    uses_threads: bool = True


@dataclasses.dataclass(frozen=True)
class Contender:
    """One implementation of a job.

    `run(turn)` does the job once. `turn` counts the calls, so `run` can rotate through operands.
    """

    name: str
    run: Callable[[int], Any]
    ours: bool = False  # whether this is slantile, whose wrong result fails the benchmark
    threads: int | None = None  # slantile's thread count, if not the default
    # These replace the case's values when the contender's job has another size or result.
    work: float | None = None
    check: Callable[[Any, int], float] | None = None


@dataclasses.dataclass
class Case:
    """One comparison. The first contender is the subject, and the others are its peers."""

    contenders: list[Contender]
    # check(result, turn) is the largest error as a multiple of what is allowed.
    check: Callable[[Any, int], float]
    work: float  # of one call; rates are in 10^9 of these a second
    unit: str = "GFLOP/s"
    # How much one call asks of each ceiling: operations, or bytes.
    ceilings: dict[Ceiling, float] = dataclasses.field(default_factory=dict)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    # The timer runs this smaller job first, to find peers that would take minutes at full size.
    preview: "Case | None" = None


@dataclasses.dataclass
class Timing:
    name: str
    ours: bool
    work: float
    error: float
    samples: list[float]  # seconds for one call
    note: str = ""

    @property
    def seconds(self) -> float:
        return statistics.median(self.samples)

    @property
    def rate(self) -> float:
        return self.work / self.seconds / 1e9

    @property
    def right(self) -> bool:
        return self.error <= 1


@dataclasses.dataclass
class CeilingTiming:
    name: str
    unit: str
    demand: float  # the operations or bytes of one call of the subject
    samples: list[float]  # operations or bytes a second
    # CPU time over wall time for each thread, which is 1 when every thread has its own core.
    core_shares: list[float] = dataclasses.field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.samples) / 1e9


@dataclasses.dataclass
class Result:
    timings: list[Timing]
    unit: str
    ceilings: list[CeilingTiming] = dataclasses.field(default_factory=list)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    # Guarantees of the library that the run found broken, such as the bound on scratch memory.
    violations: list[str] = dataclasses.field(default_factory=list)
    label: str = ""
    trace: list[tuple[str, float, float]] = dataclasses.field(default_factory=list)  # of one call
    parts: list["Result"] = dataclasses.field(default_factory=list)  # of a sweep, the worst first

    @property
    def subject(self) -> Timing:
        return self.timings[0]

    @property
    def best_peer(self) -> Timing | None:
        """The fastest peer. An inexact one counts, since leaving it out would favour slantile."""
        return max(self.timings[1:], key=lambda timing: timing.rate, default=None)

    @property
    def ratios(self) -> dict[str, float]:
        """The subject's speed over that of each peer and each ceiling."""
        ratios = {peer.name: self.subject.rate / peer.rate for peer in self.timings[1:]}
        if ratios:
            ratios[BEST_PEER] = min(ratios.values())
        for ceiling in self.ceilings:
            ratios[ceiling.name] = ceiling.demand / self.subject.seconds / 1e9 / ceiling.rate
        return ratios

    @property
    def nearest_ceiling(self) -> str | None:
        """The name of the ceiling that the subject comes closest to, and so is limited by."""
        names = (ceiling.name for ceiling in self.ceilings)
        return max(names, key=self.ratios.__getitem__, default=None)

    @property
    def oversubscribed(self) -> bool:
        """Whether the threads had to share cores, with each other or with other programs."""
        shares = [share for ceiling in self.ceilings for share in ceiling.core_shares]
        return bool(shares) and statistics.median(shares) < _LEAST_CORE_SHARE

    @property
    def failures(self) -> list[str]:
        return self.violations + [
            f"{timing.name} is wrong: its error is {timing.error:.3g} times what is allowed"
            for timing in self.timings
            if timing.ours and not timing.right
        ]
