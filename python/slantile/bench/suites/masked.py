"""Padded batches and mixture-of-experts layers. Rates count the valid rows only."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

import slantile as st
from slantile.bench.case import Case, Contender
from slantile.bench.ceilings import arithmetic_ceiling
from slantile.bench.data import Array, normal, product_error, to_numpy
from slantile.bench.peers import Method, Peers
from slantile.bench.suite import Row, Session


@dataclasses.dataclass(frozen=True)
class Shape:
    batch: int
    m: int
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.batch}x{self.m}x{self.k}x{self.n}"


SHAPES = Shape(64, 512, 128, 128), Shape(64, 128, 768, 768), Shape(32, 64, 2048, 1408)


class Batch:
    """Entries with the given numbers of valid rows: padded to M, or grouped end to end."""

    def __init__(
        self, shape: Shape, dtype: str, *, grouped: bool, lengths: Array | None = None
    ) -> None:
        if lengths is None:
            lengths = np.random.default_rng(0).integers(shape.m + 1, size=shape.batch)
        self.lengths, self.grouped = lengths, grouped
        self.flop = 2.0 * int(lengths.sum()) * shape.k * shape.n
        rows = (int(lengths.sum()),) if grouped else (shape.batch, shape.m)
        self.a = normal((*rows, shape.k), dtype, seed=1)
        self.b = normal((shape.batch, shape.k, shape.n), dtype, seed=2)
        self.out_shape = (*rows, shape.n)
        ends = np.cumsum(lengths)
        # For each entry that has valid rows: its `b`, and where they are in `a` and the result.
        self.parts: list[tuple[Array, Any]] = [
            (self.b[i], slice(int(ends[i]) - count, int(ends[i])) if grouped else (i, slice(count)))
            for i, count in enumerate(map(int, lengths))
            if count
        ]

    def check(self, result: Any, _turn: int) -> float:
        out = to_numpy(result)
        if out.shape != self.out_shape:
            return math.inf
        return max(product_error(out[rows], self.a[rows], b) for b, rows in self.parts)

    def ours(self, name: str = "slantile", threads: int | None = None) -> Contender:
        def run(_turn: int) -> Any:
            if self.grouped:
                return st.grouped_matmul(self.a, self.b, self.lengths)
            return st.masked_bmm(self.a, self.b, lengths=self.lengths)

        return Contender(name, run, ours=True, threads=threads, work=self.flop, check=self.check)

    def loop(self, method: Method) -> Contender:
        calls = [(method.bind(self.a[rows], b), rows) for b, rows in self.parts]

        def run(_turn: int) -> Any:
            # Unlike masked_bmm, the loop leaves the padding of the output unset.
            out = method.wrap(np.empty(self.out_shape, method.out_dtype))
            for call, rows in calls:
                call(out[rows])
            return out

        return Contender(f"{method.name} loop", run)

    def batched(self, peers: Peers) -> Iterator[Contender]:
        """Yields torch's operators that take the whole batch in one call."""
        torch, a, b = peers.torch, peers.tensor(self.a), peers.tensor(self.b)
        if not self.grouped:
            yield Contender("torch.bmm", lambda _turn: torch.bmm(a, b))
            a_f32, b_f32 = a.float(), b.float()
            yield Contender(
                "torch.bmm via f32", lambda _turn: torch.bmm(a_f32.copy_(a), b_f32.copy_(b))
            )
        elif torch.__version__ >= "2.9":  # the first to have it for the CPU
            ends = torch.from_numpy(np.cumsum(self.lengths, dtype=np.int32))
            yield Contender("torch._grouped_mm", lambda _turn: torch._grouped_mm(a, b, ends))


def against_peers(shape: Shape, session: Session, dtype: str, *, grouped: bool) -> Case:
    batch, peers = Batch(shape, dtype, grouped=grouped), session.peers
    tallest = max((batch.a[rows] for _, rows in batch.parts), key=len)
    in_place = (method for method in peers.methods(tallest, batch.b[0]) if not method.allocates)
    contenders = [batch.ours(), *map(batch.loop, in_place)]
    if peers.torch:
        contenders += batch.batched(peers)
    case = Case(
        contenders, batch.check, batch.flop, ceilings={arithmetic_ceiling(dtype): batch.flop}
    )
    if shape.batch > 2:
        case.preview = against_peers(
            dataclasses.replace(shape, batch=2), session, dtype, grouped=grouped
        )
    return case


def one_long_entry(shape: Shape, _session: Session, dtype: str, *, grouped: bool) -> Case:
    lengths = np.zeros(shape.batch, np.int64)
    lengths[shape.batch // 2] = shape.m
    batch = Batch(shape, dtype, grouped=grouped, lengths=lengths)
    return Case([batch.ours("2 threads", 2), batch.ours("1 thread", 1)], batch.check, batch.flop)


def rows() -> Iterator[Row]:
    for grouped, kind in ((False, "bmm"), (True, "grouped")):
        for shape in SHAPES:
            yield Row(f"{kind}-{shape}", functools.partial(against_peers, shape, grouped=grouped))
        build = functools.partial(one_long_entry, Shape(8, 512, 2048, 768), grouped=grouped)
        yield Row(f"{kind}-one-long-entry", build)
