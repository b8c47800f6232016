"""The tensor-parallel operators, against our matmul and then the transport's own collective.

The unfused variant keeps its intermediate buffers between calls and leaves its sums in float32, so
it is charged for nothing but the product and the collective.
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
from slantile.bench.suites import dist_decoder
from slantile.bench.suites.matmul import FEW_ROWS, Operands, Shape

UNFUSED, ALONE = "unfused", "matmul alone"
_SAMPLE_SECONDS = 0.01
_M, _K, _N = 2048, 2048, 4096

_Trace = list[tuple[str, float, float]]


@dataclasses.dataclass
class Variants:
    """One job fused, unfused and with no communication. Each call takes the weights."""

    fused: Callable[..., Array]
    unfused: Callable[[Array], Array]
    alone: Callable[[Array], Array]
    # The factors whose product is this rank's result.
    factors: Callable[[Array], tuple[Array, Array]]


@dataclasses.dataclass
class RowShard:
    """This rank's rows. The collectives need equal blocks, so the last blocks are padded."""

    ranks: Ranks
    m: int

    def __post_init__(self) -> None:
        self.rank, self.size = st.dist.rank_and_size(self.ranks.group)
        self.block = math.ceil(self.m / self.size)
        self.own = slice(
            min(self.rank * self.block, self.m), min((self.rank + 1) * self.block, self.m)
        )
        self.own_rows = self.own.stop - self.own.start


def _all_gather(shard: RowShard, a: Array, n: int, out_dtype: str) -> Variants:
    group = shard.ranks.group
    part = aligned((shard.block, a.shape[1]), a.dtype)
    whole = aligned((shard.block * shard.size, a.shape[1]), a.dtype)
    own, gathered = part[: shard.own_rows], whole[: shard.m]
    own[:] = a[shard.own]
    sent, received = part.view(np.uint8), whole.view(np.uint8)

    def unfused(b: Array) -> Any:
        shard.ranks.all_gather(sent, received)
        return st.matmul(gathered, b)

    return Variants(
        lambda b, trace=None: st.dist.all_gather_matmul(own, b, group, trace=trace),
        unfused,
        lambda b: st.matmul(a, b),
        lambda b: (a, b),
    )


def _reduction(shard: RowShard, a: Array, n: int, out_dtype: str, *, scatter: bool) -> Variants:
    group, rows = shard.ranks.group, shard.own_rows
    # Each rank's rows are rotated by its rank, so that no two ranks have the same product.
    every_a = [np.roll(a, rank, axis=1) for rank in range(shard.size)]
    own = every_a[shard.rank]
    padded = aligned((shard.block * shard.size, n), np.float32)
    product, part = padded[: shard.m], aligned((shard.block, n), np.float32)

    def alone(b: Array) -> Any:
        return st.matmul(own, b, out=product)

    def scattered(b: Array) -> Array:
        st.matmul(own, b, out=product)
        shard.ranks.reduce_scatter(padded, part)
        return part[:rows]

    def reduced(b: Array) -> Array:
        st.matmul(own, b, out=product)
        shard.ranks.all_reduce(product)
        return product

    def factors(b: Array) -> tuple[Array, Array]:
        return np.hstack(every_a)[shard.own if scatter else slice(None)], np.vstack(
            [b] * shard.size
        )

    def fused_scatter(b: Array, trace: _Trace | None = None) -> Any:
        return st.dist.matmul_reduce_scatter(own, b, group, rows=rows, trace=trace)

    def fused_reduce(b: Array, trace: _Trace | None = None) -> Any:
        return st.dist.matmul_all_reduce(own, b, group, out_dtype=out_dtype, trace=trace)

    if scatter:
        return Variants(fused_scatter, scattered, alone, factors)
    return Variants(fused_reduce, reduced, alone, factors)


_OPERATORS: dict[str, Callable[[RowShard, Array, int, str], Variants]] = {
    "all-gather": _all_gather,
    "reduce-scatter": functools.partial(_reduction, scatter=True),
    "all-reduce": functools.partial(_reduction, scatter=False),
}


def _sample(ranks: Ranks, run: Callable[[], object], calls: int) -> float:
    """Returns the seconds of one call on the slowest rank. All ranks start together."""
    ranks.max_over_ranks(0)
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return ranks.max_over_ranks((time.perf_counter() - start) / calls)


def _interleave(
    ranks: Ranks, session: Session, runs: list[Callable[[], object]]
) -> list[list[float]]:
    """Samples the runs in turn. The loop reads only times that all ranks share, to stay in step."""
    calls = max(int(_SAMPLE_SECONDS / _sample(ranks, runs[0], 1)), 1)
    samples: list[list[float]] = [[] for _ in runs]
    order = itertools.cycle(itertools.permutations(range(len(runs))))
    start = time.perf_counter()
    gc.disable()
    try:
        while (
            len(samples[0]) < session.timer.rounds
            or ranks.max_over_ranks(time.perf_counter() - start) < session.timer.seconds
        ):
            session.timer.show(f"round {len(samples[0]) + 1}")
            for index in next(order):
                samples[index].append(_sample(ranks, runs[index], calls))
    finally:
        gc.enable()
    return samples


def _round_trip(ranks: Ranks) -> float:
    run = functools.partial(ranks.ping_pong, np.zeros(64, np.uint8))
    return statistics.median(_sample(ranks, run, 10) for _ in range(9))


def _measure(operator: str, shape: Shape, f32_out: bool, session: Session, dtype: str) -> Result:
    ranks = join()
    operands = Operands(shape, dtype)
    shard = RowShard(ranks, shape.m)
    variants = _OPERATORS[operator](shard, operands.a, shape.n, "float32" if f32_out else dtype)
    weights = itertools.cycle(operands.weights)

    def error(variant: Callable[[Array], Array]) -> float:
        b = next(weights)
        return ranks.max_over_ranks(product_error(variant(b), *variants.factors(b)))

    def on_next_weights(variant: Callable[[Array], Array]) -> Callable[[], Array]:
        return lambda: variant(next(weights))

    errors = error(variants.fused), error(variants.unfused)
    runs = [
        on_next_weights(variant) for variant in (variants.fused, variants.unfused, variants.alone)
    ]
    samples = _interleave(ranks, session, [*runs])
    fused, unfused, alone = map(statistics.median, samples)
    trace: _Trace = []
    ranks.max_over_ranks(0)
    variants.fused(next(weights), trace)

    communication = unfused - alone
    facts: dict[str, Any] = {"transport": ranks.name, "ranks": shard.size}
    facts["products"] = sum(activity == "multiply" for activity, _, _ in trace)
    facts["communication / matmul"] = communication / alone
    if shape.m <= FEW_ROWS:
        facts["round trip, us"] = _round_trip(ranks) * 1e6
    elif communication > 0.1 * alone:  # a smaller difference is lost in the noise of the timings
        facts["hidden"] = (unfused - fused) / communication
    return Result(
        [
            Timing("slantile", True, shape.flop, errors[0], samples[0]),
            Timing(UNFUSED, False, shape.flop, errors[1], samples[1]),
        ],
        "GFLOP/s",
        [CeilingTiming(ALONE, "GFLOP/s", shape.flop, [shape.flop / each for each in samples[2]])],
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
        yield row(f"{operator}-k8192", operator, Shape(_M, 8192, _N))
        if operator == "all-reduce":
            yield row(f"{operator}-f32", operator, Shape(_M, _K, _N), f32_out=True)
        for m in (1, 4, 16, 64, 256, 512, 1024):
            yield row(f"{operator}-m{m}", operator, Shape(m, _K, _N))
    yield from dist_decoder.rows()
