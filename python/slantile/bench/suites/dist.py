"""The tensor-parallel operators, against our matmul and then the transport's own collective.

The unfused form keeps its intermediate buffers between calls and leaves its sums in float32, so it
is charged for nothing but the product and the collective.
"""

import dataclasses
import functools
import gc
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import slantile as st
from slantile.bench.case import CeilingTiming, Result, Timing
from slantile.bench.data import Array, aligned, product_error
from slantile.bench.ranks import Ranks, join
from slantile.bench.suite import Row, Session
from slantile.bench.suites.matmul import FEW_ROWS, Operands, Shape

UNFUSED, ALONE = "unfused", "matmul alone"
HIDDEN_TARGET = 0.8
_SLOW_LINK = 0.5, 0.8  # communication over multiplication, where that target applies
_MOST_LOSS = 0.05
_SAMPLE_SECONDS = 0.01
_M, _K, _N = 2048, 2048, 4096

_Trace = list[tuple[str, float, float]]


@dataclasses.dataclass
class Forms:
    """One job, three ways. Each is passed the weights."""

    fused: Callable[..., Array]
    unfused: Callable[[Array], Array]
    alone: Callable[[Array], Array]
    # The factors whose product is this rank's result.
    factors: Callable[[Array], tuple[Array, Array]]


@dataclasses.dataclass
class Place:
    """The collectives take equal blocks, so the last ones are padded."""

    ranks: Ranks
    m: int

    def __post_init__(self) -> None:
        self.rank, self.size = st.dist.rank_and_size(self.ranks.group)
        self.block = math.ceil(self.m / self.size)
        self.own = slice(
            min(self.rank * self.block, self.m), min((self.rank + 1) * self.block, self.m)
        )
        self.own_rows = self.own.stop - self.own.start


def _all_gather(place: Place, a: Array, n: int, out_dtype: str) -> Forms:
    group = place.ranks.group
    part = aligned((place.block, a.shape[1]), a.dtype)
    whole = aligned((place.block * place.size, a.shape[1]), a.dtype)
    own, gathered = part[: place.own_rows], whole[: place.m]
    own[:] = a[place.own]
    sent, received = part.view(np.uint8), whole.view(np.uint8)

    def unfused(b: Array) -> Any:
        place.ranks.all_gather(sent, received)
        return st.matmul(gathered, b)

    return Forms(
        lambda b, trace=None: st.dist.all_gather_matmul(own, b, group, trace=trace),
        unfused,
        lambda b: st.matmul(a, b),
        lambda b: (a, b),
    )


def _reduction(place: Place, a: Array, n: int, out_dtype: str, *, scatter: bool) -> Forms:
    group, rows = place.ranks.group, place.own_rows
    # Each rank's rows are rotated by its rank, so that no two ranks have the same product.
    every_a = [np.roll(a, rank, axis=1) for rank in range(place.size)]
    own = every_a[place.rank]
    padded = aligned((place.block * place.size, n), np.float32)
    product, part = padded[: place.m], aligned((place.block, n), np.float32)

    def alone(b: Array) -> Any:
        return st.matmul(own, b, out=product)

    def scattered(b: Array) -> Array:
        st.matmul(own, b, out=product)
        place.ranks.reduce_scatter(padded, part)
        return part[:rows]

    def reduced(b: Array) -> Array:
        st.matmul(own, b, out=product)
        place.ranks.all_reduce(product)
        return product

    def factors(b: Array) -> tuple[Array, Array]:
        return np.hstack(every_a)[place.own if scatter else slice(None)], np.vstack(
            [b] * place.size
        )

    def fused_scatter(b: Array, trace: _Trace | None = None) -> Any:
        return st.dist.matmul_reduce_scatter(own, b, group, rows=rows, trace=trace)

    def fused_reduce(b: Array, trace: _Trace | None = None) -> Any:
        return st.dist.matmul_all_reduce(own, b, group, out_dtype=out_dtype, trace=trace)

    if scatter:
        return Forms(fused_scatter, scattered, alone, factors)
    return Forms(fused_reduce, reduced, alone, factors)


_OPERATORS: dict[str, Callable[[Place, Array, int, str], Forms]] = {
    "all-gather": _all_gather,
    "reduce-scatter": functools.partial(_reduction, scatter=True),
    "all-reduce": functools.partial(_reduction, scatter=False),
}


def _sample(ranks: Ranks, run: Callable[[], object], calls: int) -> float:
    """Seconds for one call on the slowest rank. All start together."""
    ranks.largest(0)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return ranks.largest((time.perf_counter() - start) / calls)


def _race(ranks: Ranks, session: Session, runs: list[Callable[[], object]]) -> list[list[float]]:
    """Every decision rests on figures that all ranks share, so they stay in step."""
    calls = max(int(_SAMPLE_SECONDS / _sample(ranks, runs[0], 1)), 1)
    samples: list[list[float]] = [[] for _ in runs]
    order = itertools.cycle(itertools.permutations(range(len(runs))))
    start = time.perf_counter()
    gc.disable()
    try:
        while (
            len(samples[0]) < session.timer.rounds
            or ranks.largest(time.perf_counter() - start) < session.timer.seconds
        ):
            session.timer.show(f"round {len(samples[0]) + 1}")
            for index in next(order):
                samples[index].append(_sample(ranks, runs[index], calls))
    finally:
        gc.enable()
    return samples


def _round_trip(ranks: Ranks) -> float:
    run = functools.partial(ranks.pass_round, np.zeros(64, np.uint8))
    return statistics.median(_sample(ranks, run, 10) for _ in range(9))


def _measure(operator: str, shape: Shape, f32_out: bool, session: Session, dtype: str) -> Result:
    ranks = join()
    operands = Operands(shape, dtype)
    place = Place(ranks, shape.m)
    forms = _OPERATORS[operator](place, operands.a, shape.n, "float32" if f32_out else dtype)
    weights = itertools.cycle(operands.weights)

    def error(form: Callable[[Array], Array]) -> float:
        b = next(weights)
        return ranks.largest(product_error(form(b), *forms.factors(b)))

    def on_next_weights(form: Callable[[Array], Array]) -> Callable[[], Array]:
        return lambda: form(next(weights))

    errors = error(forms.fused), error(forms.unfused)
    runs = [on_next_weights(form) for form in (forms.fused, forms.unfused, forms.alone)]
    samples = _race(ranks, session, [*runs])
    fused, unfused, alone = map(statistics.median, samples)
    trace: _Trace = []
    ranks.largest(0)
    forms.fused(next(weights), trace)

    communication = unfused - alone
    facts: dict[str, Any] = {"transport": ranks.name, "ranks": place.size}
    facts["communication / matmul"] = communication / alone
    allowed = unfused * (1 + _MOST_LOSS)
    if shape.m <= FEW_ROWS:
        round_trip = _round_trip(ranks)
        facts["round trip, us"] = round_trip * 1e6
        allowed += round_trip
    elif communication > 0.1 * alone:  # less is lost in the noise of the timings
        facts["hidden"] = (unfused - fused) / communication
        if shape.m == _M and _SLOW_LINK[0] <= communication / alone <= _SLOW_LINK[1]:
            facts["to hide"] = HIDDEN_TARGET
            allowed = unfused - HIDDEN_TARGET * communication
    return Result(
        [
            Timing("slantile", True, shape.flop, errors[0], samples[0]),
            Timing(UNFUSED, False, shape.flop, errors[1], samples[1]),
        ],
        "GFLOP/s",
        [CeilingTiming(ALONE, "GFLOP/s", shape.flop, [shape.flop / each for each in samples[2]])],
        {UNFUSED: unfused / allowed},
        facts,
        trace=trace,
    )


def rows() -> Iterator[Row]:
    def row(name: str, operator: str, shape: Shape, *, f32_out: bool = False) -> Row:
        build = functools.partial(_measure, operator, shape, f32_out)
        return Row(name, build, ("bfloat16", "float16"), default=name == operator)

    for operator in _OPERATORS:
        yield row(operator, operator, Shape(_M, _K, _N))
        yield row(f"{operator}-kn", operator, Shape(_M, _K, _N, "row"))
        if operator == "all-reduce":
            yield row(f"{operator}-f32", operator, Shape(_M, _K, _N), f32_out=True)
        for m in (1, 4, 16, 64, 256, 512, 1024):
            yield row(f"{operator}-m{m}", operator, Shape(m, _K, _N))
