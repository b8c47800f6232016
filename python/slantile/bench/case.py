"""What a suite hands over to be timed, and what it gets back."""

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


@dataclasses.dataclass(frozen=True)
class Contender:
    """`run(turn)` does the job once. Turns count up, so that it can rotate through operands."""

    name: str
    run: Callable[[int], Any]
    ours: bool = False  # a wrong result then fails the benchmark
    threads: int | None = None  # for ours, if not all
    # In place of the case's, for a contender that does another job.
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
    # The least ratio to BEST_PEER, to a named contender or to a named ceiling.
    targets: dict[str, float] = dataclasses.field(default_factory=dict)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    # A small job with the same contenders, to find those that would take minutes over this one.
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
    demand: float
    samples: list[float]  # operations or bytes a second
    # The share of a core that each thread had. A ceiling's loop would use all of it.
    core_shares: list[float] = dataclasses.field(default_factory=list)

    @property
    def rate(self) -> float:
        return statistics.median(self.samples) / 1e9


@dataclasses.dataclass
class Result:
    timings: list[Timing]
    unit: str
    ceilings: list[CeilingTiming] = dataclasses.field(default_factory=list)
    targets: dict[str, float] = dataclasses.field(default_factory=dict)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)
    broken_promises: list[str] = dataclasses.field(default_factory=list)
    label: str = ""
    trace: list[tuple[str, float, float]] = dataclasses.field(default_factory=list)  # of one call

    @property
    def subject(self) -> Timing:
        return self.timings[0]

    @property
    def best_peer(self) -> Timing | None:
        """An inexact peer counts too: leaving it out could only flatter the subject."""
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
    def verdicts(self) -> dict[str, bool]:
        """Whether each target is met. One whose peer did not run has no verdict."""
        ratios = self.ratios
        return {name: ratios[name] >= goal for name, goal in self.targets.items() if name in ratios}

    @property
    def crowded(self) -> bool:
        """Whether the threads had to share cores, with each other or with other programs."""
        shares = [share for ceiling in self.ceilings for share in ceiling.core_shares]
        return bool(shares) and statistics.median(shares) < _LEAST_CORE_SHARE

    @property
    def failures(self) -> list[str]:
        return self.broken_promises + [
            f"{timing.name} is wrong: its error is {timing.error:.3g} times what is allowed"
            for timing in self.timings
            if timing.ours and not timing.right
        ]
