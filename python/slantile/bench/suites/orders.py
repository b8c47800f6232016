"""The three tile orders on one plan, whose tiles are made small enough for the order to matter."""

import functools
from collections.abc import Iterator

import slantile as st
from slantile.bench.case import Case
from slantile.bench.suite import Row, Session
from slantile.bench.suites.matmul import Operands, Shape


def _tiled(plan: st.Plan, side: int) -> st.Plan:
    blocks = {"block_m": min(plan.block_m, side), "block_n": min(plan.block_n, side)}
    return plan.replace(tile_m=side, tile_n=side, **blocks)


def each_order(shape: Shape, side: int | None, _session: Session, dtype: str) -> Case:
    operands = Operands(shape, dtype)
    plan = st.candidates(**shape.problem(dtype))[0]
    if side:
        plan = _tiled(plan, side)
    orders = {"row": plan.replace(order="row")} | {
        f"{order} {group}": plan.replace(order=order, group=group)
        for order, group in (
            ("panel", 2),
            ("panel", 4),
            ("panel", 8),
            ("diagonal", 4),
            ("diagonal", 8),
        )
    }
    return operands.case(
        *(operands.ours(name, plan=each) for name, each in orders.items()),
        facts={"grid": f"{-(-shape.m // plan.tile_m)} x {-(-shape.n // plan.tile_n)}"},
    )


def rows() -> Iterator[Row]:
    # `b` takes 56 MiB, more than a 32 MiB L3 holds.
    shape = Shape(512, 2048, 14336)
    for side in (None, 64, 32):
        name = f"{shape}-tile{side}" if side else str(shape)
        yield Row(name, functools.partial(each_order, shape, side))
