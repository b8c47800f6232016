"""The fused transform and quantisation, against the same steps in PyTorch."""

import dataclasses
import functools
import math
import timeit
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import slantile as st
from slantile.bench.case import Case, Contender
from slantile.bench.ceilings import arithmetic_ceiling
from slantile.bench.data import DTYPES, SHORT_NAMES, Array, normal
from slantile.bench.peers import Peers
from slantile.bench.suite import Row, Session


@dataclasses.dataclass(frozen=True)
class Shape:
    tokens: int
    m: int
    n: int

    def __str__(self) -> str:
        return f"{self.tokens}x{self.m}x{self.n}"

    @property
    def flop(self) -> float:
        return 2.0 * self.tokens * self.m * self.n * (self.m + self.n)


_SHAPES = Shape(2048, 64, 64), Shape(2048, 112, 128), Shape(2048, 24, 24), Shape(1, 64, 64)
_CHECKED_TOKENS = 8
_FEW_TOKENS = 16


def rotation(size: int, dtype: str) -> Array:
    matrix = np.linalg.qr(np.random.default_rng(size).standard_normal((size, size))).Q
    return matrix.astype(DTYPES[dtype])


def _in_torch(x: Any, p1: Any, p2: Any, compute: Any) -> tuple[Any, Any]:
    """Does what flat_quant does, with the two products in the type `compute`."""
    t = (x.to(compute) @ p2).to(x.dtype).to(compute)
    z = (p1 @ t).flatten(1).float()
    scales = z.abs().amax(1) / 7
    codes = (z / scales[:, None]).round_().clamp_(-8, 7).char()
    return (codes[:, ::2] & 15 | codes[:, 1::2] << 4).byte(), scales


class _Operands:
    def __init__(self, shape: Shape, dtype: str) -> None:
        self.x = normal(dataclasses.astuple(shape), dtype, seed=1)
        self.p1, self.p2 = rotation(shape.m, dtype), rotation(shape.n, dtype)

    def check(self, result: Any, _turn: int) -> float:
        """Allows half a quantisation step from float64, plus a little for 16-bit rounding."""
        if not isinstance(result, st.Quantized):
            codes, scales = (each.numpy() for each in result)
            result = st.Quantized(codes, scales, "int4", (len(codes), self.x[0].size))
        last = slice(-_CHECKED_TOKENS, None)
        x, p1, p2 = (each.astype(np.float64) for each in (self.x[last], self.p1, self.p2))
        # MXFP4 clamps a scaled value of nearly 8 to 6, which is an error of a quarter.
        block, half_step = (32, 1 / 4) if result.format == "mxfp4" else (x[0].size, 1 / 14)
        exact = (p1 @ x @ p2).reshape(-1, block)
        allowed = np.abs(exact).max(axis=1, keepdims=True) * (half_step + 0.01)
        error = float(
            (np.abs(st.dequantize(result)[last].reshape(-1, block) - exact) / allowed).max()
        )
        return math.inf if math.isnan(error) else error

    def ours(self, name: str, format: str) -> Contender:
        x, p1, p2 = self.x, self.p1, self.p2
        return Contender(name, lambda _turn: st.flat_quant(x, p1, p2, format=format), ours=True)


def _torch_peers(
    shape: Shape, operands: _Operands, peers: Peers, dtype: str, compiled: bool
) -> Iterator[Contender]:
    torch = peers.torch

    def bind(function: Any, compute: str, tokens: int) -> Callable[[], Any]:
        x, p1, p2 = map(peers.tensor, (operands.x[-tokens:], operands.p1, operands.p2))
        kind = getattr(torch, compute)
        return functools.partial(function, x, p1.to(kind), p2.to(kind), kind)

    def trial_seconds(compute: str) -> float:
        return min(timeit.repeat(bind(_in_torch, compute, _FEW_TOKENS), number=1, repeat=2))

    def contender(name: str, call: Callable[[], Any], tokens: int) -> Contender:
        call()  # the first call may compile
        return Contender(name, lambda _turn: call(), work=shape.flop * tokens / shape.tokens)

    # Without 16-bit instructions torch takes many seconds a call, so it gets a part of the job.
    slow = trial_seconds(dtype) > 2 * trial_seconds("float32")
    torch.compiler.reset()
    for compute in dict.fromkeys([dtype, "float32"]):
        tokens = min(shape.tokens, _FEW_TOKENS) if slow and compute == dtype else shape.tokens
        name = SHORT_NAMES[compute] + (f", {tokens}" if tokens < shape.tokens else "")
        yield contender(f"torch {name}", bind(_in_torch, compute, tokens), tokens)
        if compiled:
            function = torch.compile(_in_torch, dynamic=False)
            yield contender(f"compiled {name}", bind(function, compute, tokens), tokens)


def against_peers(shape: Shape, session: Session, dtype: str, *, compiled: bool = True) -> Case:
    operands = _Operands(shape, dtype)
    contenders = [operands.ours("slantile", "int4")]
    if session.peers.torch:
        contenders += _torch_peers(shape, operands, session.peers, dtype, compiled)
    plan = st.plan(op="flat_quant", tokens=shape.tokens, m=shape.m, n=shape.n)
    return Case(
        contenders,
        operands.check,
        shape.flop,
        ceilings={arithmetic_ceiling(dtype): shape.flop},
        facts={"strategy": plan.strategy},
    )


def mxfp4_against_int4(shape: Shape, _session: Session, dtype: str) -> Case:
    operands = _Operands(shape, dtype)
    contenders = [operands.ours("mxfp4", "mxfp4"), operands.ours("int4", "int4")]
    return Case(contenders, operands.check, shape.flop)


def rows() -> Iterator[Row]:
    for shape in _SHAPES:
        yield Row(str(shape), functools.partial(against_peers, shape))
    for shape in _SHAPES:
        yield Row(f"{shape}-mxfp4", functools.partial(mxfp4_against_int4, shape))
