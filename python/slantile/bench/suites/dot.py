"""`dot` as Python calls it. bench/dot.cpp times it without the interpreter, and with strides."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np

import slantile as st
from slantile.bench.case import Case, Contender
from slantile.bench.ceilings import READ
from slantile.bench.data import DTYPES, normal
from slantile.bench.suite import Row, Session

_TOLERANCE = 1e-6  # of sum(|x * y|)
_CHUNK = 2**20
_BEYOND_CACHES = 2**27


def against_peers(size: int, session: Session, dtype: str) -> Case:
    x, y, peers = normal((size,), dtype, seed=1), normal((size,), dtype, seed=2), session.peers
    exact = magnitude = 0.0
    for start in range(0, size, _CHUNK):
        products = x[start : start + _CHUNK].astype(float) * y[start : start + _CHUNK].astype(float)
        exact += float(products.sum())
        magnitude += float(np.abs(products).sum())

    def check(result: Any, _turn: int) -> float:
        return abs(float(result) - exact) / (_TOLERANCE * magnitude)

    contenders = [Contender("slantile", lambda _turn: st.dot(x, y), ours=True)]
    if peers.torch:
        left, right, dot = peers.tensor(x), peers.tensor(y), peers.torch.dot
        contenders.append(Contender("torch", lambda _turn: dot(left, right)))
    if peers.mkl and dtype == "float32":
        sdot = peers.mkl.sdot(x, y)
        contenders.append(Contender("MKL", lambda _turn: sdot()))
    if peers.numpy and dtype == "float32":
        contenders.append(Contender("NumPy", lambda _turn: np.dot(x, y)))
    case = Case(contenders, check, 2 * x.nbytes, "GB/s")
    if size >= _BEYOND_CACHES:
        case.ceilings[READ] = case.work
    return case


def rows() -> Iterator[Row]:
    for power in (15, 20, 27):
        yield Row(f"2^{power}", functools.partial(against_peers, 2**power), tuple(reversed(DTYPES)))
