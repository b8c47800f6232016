"""Dense products on language-model shapes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import slantile as st
from slantile.bench.case import Case, Contender
from slantile.bench.ceilings import READ, arithmetic_ceiling
from slantile.bench.data import DTYPES, Array, normal, product_error
from slantile.bench.peers import Method
from slantile.bench.suite import Row, Session

FEW_ROWS = 16
# With few rows, calls rotate through this many bytes of weights, so that they read from memory
# as a model's layers do, and not from the cache.
ROTATED_BYTES = 256 * 2**20
_MOST_ROTATED = 4096
_PREVIEW_ABOVE_FLOP = 1e9


@dataclasses.dataclass(frozen=True)
class Shape:
    m: int
    k: int
    n: int
    b_layout: str = "col"  # [N, K], as a linear layer stores it; "row" is [K, N]

    def __str__(self) -> str:
        return f"{self.m}x{self.k}x{self.n}"

    @property
    def flop(self) -> float:
        return 2.0 * self.m * self.k * self.n

    def problem(self, dtype: str) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "dtype": dtype}


_LARGEST = Shape(2048, 7168, 16384, "row")
SHAPES = (
    _LARGEST,
    Shape(1024, 1024, 1024, "row"),
    Shape(512, 4096, 4096),
    Shape(128, 4096, 11008),
    Shape(16, 4096, 14336),
    Shape(4, 4096, 14336),
    Shape(1, 4096, 14336),
)


class Operands:
    """`a`, and the weight matrices that successive calls multiply it by."""

    def __init__(self, shape: Shape, dtype: str, *, rotate: bool = False) -> None:
        self.shape = shape
        self.a = normal((shape.m, shape.k), dtype, seed=1)
        count = 1
        if rotate or shape.m <= FEW_ROWS:
            each = shape.k * shape.n * DTYPES[dtype].itemsize
            count = min(ROTATED_BYTES // each + 1, _MOST_ROTATED)
        if shape.b_layout == "row":
            self.weights = list(normal((count, shape.k, shape.n), dtype, seed=2))
        else:
            self.weights = [b.T for b in normal((count, shape.n, shape.k), dtype, seed=2)]

    def check(self, result: Any, turn: int) -> float:
        return product_error(result, self.a, self.weights[turn % len(self.weights)])

    def ours(
        self,
        name: str = "slantile",
        *,
        packed: bool = False,
        plan: st.Plan | None = None,
        threads: int | None = None,
    ) -> Contender:
        a, count = self.a, len(self.weights)
        weights = [st.pack(b) for b in self.weights] if packed else self.weights
        return Contender(
            name,
            lambda turn: st.matmul(a, weights[turn % count], plan=plan),
            ours=True,
            threads=threads,
            work=self.shape.flop,
            check=self.check,
        )

    def peer(self, method: Method) -> Contender:
        calls = [method.bind(self.a, b) for b in self.weights]

        def run(turn: int) -> Any:
            if method.allocates:
                return calls[turn % len(calls)](None)
            out = method.wrap(np.empty((self.shape.m, self.shape.n), method.out_dtype))
            calls[turn % len(calls)](out)
            return out

        return Contender(method.name, run)

    def case(self, *contenders: Contender, **fields: Any) -> Case:
        return Case(list(contenders), self.check, self.shape.flop, **fields)


def against_peers(shape: Shape, session: Session, dtype: str, *, packed: bool = False) -> Case:
    operands = Operands(shape, dtype)
    b = operands.weights[0]
    methods = session.peers.methods(operands.a, b, prepacked=packed)
    plan = st.plan(
        **(dataclasses.replace(shape, b_layout="nz") if packed else shape).problem(dtype)
    )
    case = operands.case(
        operands.ours(packed=packed),
        *map(operands.peer, methods),
        ceilings={arithmetic_ceiling(dtype): shape.flop}
        | ({READ: b.nbytes} if shape.m <= FEW_ROWS else {}),
        facts={"b": "[K, N]" if shape.b_layout == "row" else "[N, K]", "tuned": plan.tuned},
    )
    if shape.m > FEW_ROWS and shape.flop > _PREVIEW_ABOVE_FLOP:
        small = Shape(min(shape.m, 256), min(shape.k, 1024), min(shape.n, 512), shape.b_layout)
        case.preview = against_peers(small, session, dtype, packed=packed)
    return case


def odd_against_even(shape: Shape, _session: Session, dtype: str) -> Case:
    even = Operands(shape, dtype)
    larger = Shape(shape.m + 1, shape.k + 1, shape.n + 1, shape.b_layout)
    odd = Operands(larger, dtype, rotate=shape.m <= FEW_ROWS)
    return odd.case(odd.ours("odd sizes"), even.ours("even sizes"))


def two_threads_against_one(shape: Shape, _session: Session, dtype: str) -> Case:
    operands = Operands(shape, dtype)
    return operands.case(
        operands.ours("2 threads", threads=2), operands.ours("1 thread", threads=1)
    )


def small_call(session: Session, dtype: str) -> Case:
    """This size measures overhead, so each library is called directly, with no wrapper."""
    operands = Operands(Shape(64, 64, 64, "row"), dtype)
    a, b, peers = operands.a, operands.weights[0], session.peers
    wide = a.astype(np.float32), b.astype(np.float32)

    def calling(matmul: Callable[..., Any], x: Array, y: Array) -> Callable[[int], Any]:
        return lambda _turn: matmul(x, y)

    ours = (peers.tensor(a), peers.tensor(b)) if peers.torch else (a, b)
    contenders = [Contender("slantile", calling(st.matmul, *ours), ours=True)]
    if peers.torch:
        x, y = (peers.tensor(each).clone() for each in wide)
        contenders.append(Contender("torch f32", calling(peers.torch.matmul, x, y)))
    if peers.numpy:
        contenders.append(Contender("NumPy f32", calling(np.matmul, *wide)))
    return operands.case(*contenders, facts={"arrays": "torch" if peers.torch else "NumPy"})


def row_for(shape: Shape) -> Row:
    build = functools.partial(against_peers, shape)
    return Row(str(shape), build, tuple(DTYPES), default=shape != _LARGEST)


def rows() -> Iterator[Row]:
    yield from map(row_for, SHAPES)
    yield Row("64x64x64", small_call, tuple(DTYPES), default=False)
    for shape in SHAPES:
        build = functools.partial(against_peers, shape, packed=True)
        yield Row(f"{shape}-packed", build, ("bfloat16", "float16"), default=False)
    for shape in SHAPES:
        yield Row(f"{shape}-odd", functools.partial(odd_against_even, shape), default=False)
    for shape in SHAPES:
        if shape.m > FEW_ROWS:
            build = functools.partial(two_threads_against_one, shape)
            yield Row(f"{shape}-threads", build, default=False)
