"""quant_matmul on packed weights, and the whole 4-bit layer against 16-bit products."""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import slantile as st
from slantile.bench import ggml
from slantile.bench.case import BEST_PEER, Case, Contender
from slantile.bench.ceilings import INT8, READ
from slantile.bench.data import DTYPES, Array, normal, product_error, to_numpy
from slantile.bench.suite import Row, Session
from slantile.bench.suites import matmul
from slantile.bench.suites.flat_quant import rotation
from slantile.bench.suites.matmul import Shape

ONEDNN = "oneDNN int8"
_GGML_MX = "ggml MXFP4"
_PREFILL, _BATCH, _DECODE = Shape(512, 4096, 4096), Shape(16, 4096, 14336), Shape(1, 4096, 14336)
_TARGETS = {
    (_PREFILL, "int4"): {INT8.name: 0.8},
    (_BATCH, "int4"): {ONEDNN: 1.3},
    (_DECODE, "int4"): {READ.name: 0.85},
    (_PREFILL, "mxfp4"): {_GGML_MX: 2.0},
    (_BATCH, "mxfp4"): {_GGML_MX: 1.5},
    (_DECODE, "mxfp4"): {READ.name: 0.75},
}
_TORCH_GROUP = 256  # the longest run of weights that may share a scale there
# Of the largest output, for peers that round the activations again or answer in 16 bits.
_PEER_TOLERANCE = 0.03


def _copies(shape: Shape, bytes_each: int) -> range:
    rotates = shape.m <= matmul.FEW_ROWS
    return range(matmul.ROTATED_BYTES // bytes_each + 1 if rotates else 1)


def _random_codes(rows: int, cols: int, format: str, seed: int) -> st.Quantized:
    """Scales have so few digits that every peer holds them exactly."""
    rng = np.random.default_rng(seed)
    if format == "int8":
        codes: Array = rng.integers(-128, 128, (rows, cols), np.int8)
    else:
        codes = rng.integers(0, 256, (rows, cols // 2), np.uint8)
    if format == "mxfp4":
        scales: Array = rng.integers(120, 124, (rows, cols // 32), np.uint8)
    else:
        scales = (rng.integers(64, 128, rows) / 1024).astype(np.float32)
    return st.Quantized(codes, scales, format, (rows, cols))


def _rotating(calls: list[Callable[[], Any]]) -> Callable[[int], Any]:
    return lambda turn: calls[turn % len(calls)]()


class _Operands:
    """Every contender multiplies the same values."""

    def __init__(self, shape: Shape, format: str) -> None:
        self.shape = shape
        self.xq = _random_codes(shape.m, shape.k, format, seed=1)
        if format != "mxfp4":
            self.xq.scales[:] = self.xq.scales[0]  # oneDNN has one scale for all tokens
        self.wq = _random_codes(shape.n, shape.k, "mxfp4" if format == "mxfp4" else "int4", seed=2)
        self.x, self.w = st.dequantize(self.xq), st.dequantize(self.wq)
        self.weight_bytes: int = self.wq.codes.nbytes + self.wq.scales.nbytes
        self._copies = _copies(shape, self.weight_bytes)

    def _peer(self, name: str, calls: list[Callable[[], Any]]) -> Contender:
        def check(result: Any, _turn: int) -> float:
            exact = self.x[-8:].astype(np.float64) @ self.w[-256:].astype(np.float64).T
            error = np.abs(to_numpy(result)[-8:, -256:] - exact).max() / np.abs(exact).max()
            return float(error) / _PEER_TOLERANCE if np.isfinite(error) else math.inf

        return Contender(name, _rotating(calls), check=check)

    def ours(self) -> Contender:
        xq, weights = self.xq, [st.pack(self.wq) for _ in self._copies]
        return Contender(
            "slantile", lambda turn: st.quant_matmul(xq, weights[turn % len(weights)]), ours=True
        )

    def with_ggml(self, library: ggml.Ggml) -> Contender:
        blocks, format = ggml.blocks_of(self.wq), self.wq.format
        calls = [library.matmul(self.x, blocks, format) for _ in self._copies]
        return self._peer(f"ggml {ggml.TYPES[format][0]}", calls)

    def _integer_weights(self, torch: Any) -> Any:
        return torch.from_numpy(self.w / self.wq.scales[:, None]).to(torch.int8)

    def with_torch_int4(self, torch: Any) -> Contender:
        packed = torch._convert_weight_to_int4pack_for_cpu(
            self._integer_weights(torch).int() + 8, 1
        )
        x = torch.from_numpy(self.x).bfloat16()
        scales = torch.zeros(self.shape.k // _TORCH_GROUP, self.shape.n, 2, dtype=x.dtype)
        scales[..., 0] = torch.from_numpy(self.wq.scales)
        multiply = torch._weight_int4pack_mm_for_cpu
        return self._peer(
            "torch int4",
            [
                functools.partial(multiply, x, packed.clone(), _TORCH_GROUP, scales)
                for _ in self._copies
            ],
        )

    def with_onednn(self, torch: Any) -> Contender:
        weights, scale = self._integer_weights(torch), float(self.xq.scales[0])
        # Unsigned activations, which is the form that the instructions take.
        x = torch.from_numpy(self.x / scale + 128).to(torch.uint8)
        scales, zeros = torch.from_numpy(self.wq.scales), torch.zeros(self.shape.n).long()
        ops = torch.ops.onednn

        def bind() -> Callable[[], Any]:
            packed = ops.qlinear_prepack(weights, list(x.shape))
            epilogue: tuple[Any, ...] = (None, 1.0, 0, torch.float32, "none", [], "")
            return lambda: ops.qlinear_pointwise(x, scale, 128, packed, scales, zeros, *epilogue)

        return self._peer(ONEDNN, [bind() for _ in _copies(self.shape, weights.numel())])


def against_peers(shape: Shape, format: str, session: Session, _dtype: str) -> Case:
    operands, peers = _Operands(shape, format), session.peers
    contenders = [operands.ours()]
    if peers.ggml:
        contenders.append(operands.with_ggml(peers.ggml))
    if peers.torch and format != "mxfp4":
        contenders += [operands.with_torch_int4(peers.torch), operands.with_onednn(peers.torch)]
    return Case(
        contenders,
        lambda result, _turn: product_error(result, operands.x, operands.w.T),
        shape.flop,
        "GOP/s",
        ceilings={INT8: shape.flop}
        | ({READ: operands.weight_bytes} if shape.m <= matmul.FEW_ROWS else {}),
        targets=_TARGETS.get((shape, format), {}),
    )


def whole_layer(shape: Shape, format: str, session: Session, dtype: str) -> Case:
    """Transform, quantise and multiply, against the 16-bit product that they replace."""
    case = matmul.against_peers(shape, session, dtype, packed=True)
    x = normal((shape.m, shape.k), dtype, seed=1)
    p1, p2 = (rotation(size, dtype) for size in st.flat_factors(shape.k))
    # A rotation is its own inverse transposed, so the same transform folds it into the weights.
    wq = st.flat_quant(normal((shape.n, shape.k), dtype, seed=2), p1, p2, format=format)
    weights = [st.pack(wq) for _ in _copies(shape, wq.codes.nbytes)]

    def run(turn: int) -> Any:
        xq = st.flat_quant(x, p1, p2, format=format)
        return st.quant_matmul(xq, weights[turn % len(weights)], out_dtype=DTYPES[dtype])

    def check(result: Any, _turn: int) -> float:
        xq = st.flat_quant(x, p1, p2, format=format)
        return product_error(result, st.dequantize(xq), st.dequantize(wq).T)

    case.contenders[0] = Contender("slantile", run, ours=True, check=check)
    case.unit, case.ceilings, case.facts = "GOP/s", {}, {}
    case.targets = {BEST_PEER: 3.0} if format == "int4" else {}
    return case


def rows() -> Iterator[Row]:
    for format in ("int4", "mxfp4", "int8"):
        for shape in (_PREFILL, _BATCH, _DECODE):
            build = functools.partial(against_peers, shape, format)
            yield Row(f"{shape}-{format}", build, ("float32",), default=format != "int8")
    for format in ("int4", "mxfp4"):
        for shape in (_PREFILL, _DECODE):
            build = functools.partial(whole_layer, shape, format)
            yield Row(f"layer-{shape}-{format}", build, default=format == "int4")
