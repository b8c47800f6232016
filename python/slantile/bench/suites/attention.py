"""Attention beside PyTorch's scaled_dot_product_attention. Rates count the visible pairs only."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np

import slantile as st
from slantile.bench.case import Case, Contender
from slantile.bench.ceilings import FMA, READ
from slantile.bench.data import DTYPES, SHORT_NAMES, Array, normal
from slantile.bench.suite import Row, Session

_ROTATED_BYTES = 320 * 2**20
_CHECKED_QUERIES = 24


@dataclasses.dataclass(frozen=True)
class Shape:
    """Several queries of one sequence are causal. Those of a padded batch see their sequence."""

    queries: int
    keys: int
    size: int
    heads: int = 32
    kv_heads: int = 8
    batch: int = 1


class Job:
    def __init__(self, shape: Shape, dtype: str) -> None:
        self.shape, self.dtype = shape, dtype
        self.causal = shape.batch == 1 and shape.queries > 1
        self.q = normal((shape.batch, shape.heads, shape.queries, shape.size), dtype, seed=1)
        kv_shape = (shape.batch, shape.kv_heads, shape.keys, shape.size)
        self.kv_bytes = 2 * math.prod(kv_shape) * DTYPES[dtype].itemsize
        # A single query is bound by memory, so its keys and values must not be in a cache.
        copies = -(-_ROTATED_BYTES // self.kv_bytes) if shape.queries == 1 else 1
        self.kv = [
            (normal(kv_shape, dtype, seed=2 + 2 * i), normal(kv_shape, dtype, seed=3 + 2 * i))
            for i in range(copies)
        ]
        self.lengths, self.mask = [shape.keys], None
        pairs = shape.queries * (shape.keys + 1) // 2 if self.causal else shape.keys
        if shape.batch > 1:
            lengths = np.random.default_rng(0).integers(shape.keys + 1, size=shape.batch)
            valid = np.arange(shape.keys) < lengths[:, None]
            self.lengths, pairs = lengths.tolist(), int((lengths**2).sum())
            self.mask = valid[:, None, :, None] & valid[:, None, None, :]
        self.flop = 4.0 * pairs * shape.heads * shape.size

    def run(self, turn: int) -> Any:
        k, v = self.kv[turn % len(self.kv)]
        return st.attention(self.q, k, v, mask=self.mask, causal=self.causal)

    def check(self, result: Any, turn: int) -> float:
        """`result[b]` is that of sequence b, with or without its padding."""
        k, v = self.kv[turn % len(self.kv)]
        shape, rng, worst = self.shape, np.random.default_rng(0), 0.0
        # Weights and results are each rounded once to a 16-bit type.
        tolerance = max(float(ml_dtypes.finfo(DTYPES[self.dtype]).eps), 1e-5)  # type: ignore[no-untyped-call]
        for _ in range(_CHECKED_QUERIES):
            b, head = int(rng.integers(shape.batch)), int(rng.integers(shape.heads))
            if not self.lengths[b]:
                continue
            i = int(rng.integers(min(self.lengths[b], shape.queries)))
            seen = (
                b,
                head * shape.kv_heads // shape.heads,
                slice(i + 1 if self.causal else self.lengths[b]),
            )
            scores = k[seen].astype(np.float64) @ self.q[b, head, i].astype(np.float64)
            weights = np.exp((scores - scores.max()) / math.sqrt(shape.size))
            weights, values = weights / weights.sum(), v[seen].astype(np.float64)
            got = np.array([float(value) for value in result[b][head, i]])
            errors = np.abs(got - weights @ values) / (tolerance * (weights @ np.abs(values)))
            worst = max(worst, float(np.nan_to_num(errors, nan=np.inf).max()))
        return worst

    def peers(self, session: Session, dtype: str) -> Iterator[Contender]:
        """PyTorch's ways to do the job in this type, whose operands it gets ready-made."""
        sdpa = session.peers.torch.nn.functional.scaled_dot_product_attention
        shape, name = self.shape, f"torch {SHORT_NAMES[dtype]}"

        def tensor(array: Array) -> Any:
            return session.peers.tensor(array.astype(DTYPES[dtype], copy=False))

        q, kv = tensor(self.q), [(tensor(k), tensor(v)) for k, v in self.kv]
        if self.mask is not None:
            key_mask = session.peers.torch.from_numpy(self.mask[:, :, :1])
            parts = [
                [x[b : b + 1, :, :length] for x in (q, *kv[0])]
                for b, length in enumerate(self.lengths)
            ]
            yield Contender(f"{name}, masked", lambda _: sdpa(q, *kv[0], attn_mask=key_mask))
            yield Contender(f"{name}, each sequence", lambda _: [sdpa(*x)[0] for x in parts])
            return
        yield Contender(
            name, lambda turn: sdpa(q, *kv[turn % len(kv)], is_causal=self.causal, enable_gqa=True)
        )
        if shape.queries == 1:
            # As queries of one head, a group's heads read their keys once.
            grouped = q.view(1, shape.kv_heads, -1, shape.size)
            yield Contender(
                f"{name}, heads as queries",
                lambda turn: sdpa(grouped, *kv[turn % len(kv)]).reshape(q.shape),
            )


def against_peers(shape: Shape, session: Session, dtype: str) -> Case:
    job = Job(shape, dtype)
    contenders = [Contender("slantile", job.run, ours=True)]
    if session.peers.torch:
        for peer_dtype in ("float32", "bfloat16"):
            contenders += job.peers(session, peer_dtype)
    ceilings = {FMA: job.flop} | ({READ: float(job.kv_bytes)} if shape.queries == 1 else {})
    return Case(contenders, job.check, job.flop, ceilings=ceilings)


def rows() -> Iterator[Row]:
    shapes = {f"causal-{t}x{d}": Shape(t, t, d) for t in (512, 4096) for d in (64, 128)}
    shapes |= {f"one-query-4096x{d}": Shape(1, 4096, d) for d in (64, 128)}
    shapes["padded-8x12x512x64"] = Shape(512, 512, 64, heads=12, kv_heads=12, batch=8)
    for name, shape in shapes.items():
        build = functools.partial(against_peers, shape)
        yield Row(name, build, ("bfloat16", "float32"), default=not name.startswith("causal-4096"))
