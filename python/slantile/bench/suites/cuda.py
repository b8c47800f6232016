"""The CUDA kernels beside cuBLAS and torch.

Each contender is captured in a CUDA graph, several calls at a time, and a sample is its replay and
the wait for it. So times are those of all the calls, and none includes Python.
"""

import dataclasses
import functools
import importlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import slantile as st
from slantile.bench.case import Case, Ceiling, Contender
from slantile.bench.suite import Row, Session

_DEVICE = "cuda"
_CALLS = 64
_BEYOND_CACHE = 2**28  # with few rows, calls rotate through this many bytes of weights
_CHECKED_ROWS = 64

# A call receives its index in the graph, so that it can rotate through operands.
_Call = Callable[[int], Any]


def _torch() -> Any:
    torch = importlib.import_module("torch")
    if _DEVICE == "cuda" and not (st.info()["cuda"] and torch.cuda.is_available()):
        raise ValueError("the cuda suite needs a GPU, and slantile built with SLANTILE_CUDA=ON")
    return torch


def _normal(*shape: int, dtype: str) -> Any:
    torch = _torch()
    return torch.randn(shape, dtype=getattr(torch, dtype), device=_DEVICE)


def _replayed(call: _Call, calls: int) -> Callable[[int], Any]:
    """Runs all the calls, and gives the result of the one with index 0."""
    torch = _torch()
    call(0)  # libraries set themselves up, which no graph can capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for index in range(1, calls):
            call(index)
        result = call(0)

    def run(_turn: int, _operands: _Call = call) -> Any:  # a graph does not keep them alive
        graph.replay()
        torch.cuda.synchronize()
        return result

    return run


def _case(
    calls: dict[str, _Call], check: Callable[[Any, int], float], work: float, count: int = _CALLS
) -> Case:
    contenders = [
        Contender(name, _replayed(call, count), ours=name == "slantile")
        for name, call in calls.items()
    ]
    facts = {"gpu": _torch().cuda.get_device_name(), "calls in a sample": count}
    return Case(contenders, check, work * count, facts=facts)


def _error(got: Any, a: Any, b: Any) -> float:
    """Returns the error of sampled rows, as a multiple of one rounding plus that of f32 sums."""
    rows = slice(None, None, max(a.shape[-2] // _CHECKED_ROWS, 1))
    a, b = a[..., rows, :].double(), b.double()
    exact = a @ b
    allowed = _torch().finfo(got.dtype).eps * exact.abs() + 2.0**-17 * (a.abs() @ b.abs()) + 1e-30
    errors = (got[..., rows, :].double() - exact).abs() / allowed
    return float(errors.nan_to_num(float("inf")).max())


def _copies(m: int, weight_bytes: int) -> int:
    return min(_BEYOND_CACHE // weight_bytes + 1, 64) if m <= 128 else 1


def matmul(
    m: int, k: int, n: int, layout: str, general: bool, _session: Session, dtype: str
) -> Case:
    a = _normal(m, k, dtype=dtype)
    weights = [
        _normal(k, n, dtype=dtype) if layout == "row" else _normal(n, k, dtype=dtype).T
        for _ in range(_copies(m, 2 * k * n))
    ]
    plan = st.plan(m=m, k=k, n=n, dtype=dtype, b_layout=layout, device="cuda")
    if general:
        plans = st.candidates(m=m, k=k, n=n, dtype=dtype, b_layout=layout, device="cuda")
        plan = next(each for each in plans if each.kernel == "tiled")
    calls: dict[str, _Call] = {
        "slantile": lambda i: st.matmul(a, weights[i % len(weights)], plan=plan),
        "cuBLAS": lambda i: a @ weights[i % len(weights)],
    }
    case = _case(calls, lambda got, _turn: _error(got, a, weights[0]), 2 * m * k * n)
    case.facts["plan"] = f"{plan.kernel} {plan.tile_m}x{plan.tile_n}, {plan.order} {plan.group}"
    return case


def _ragged(batch: int, m: int, k: int, n: int, dtype: str) -> tuple[Any, Any, Any, Any]:
    """Returns a, b, lengths spread evenly from 0 to m, and the mask of valid rows."""
    torch = _torch()
    lengths = (torch.randperm(batch, device=_DEVICE) * m // (batch - 1)).int()
    valid = torch.arange(m, device=_DEVICE) < lengths[:, None]
    a = _normal(batch, m, k, dtype=dtype) * valid[..., None]
    return a, _normal(batch, k, n, dtype=dtype), lengths, valid


def ragged(batch: int, m: int, k: int, n: int, masked: bool, _session: Session, dtype: str) -> Case:
    """masked_bmm on a padded batch, or grouped_matmul on its valid rows."""
    torch = _torch()
    padded, b, sizes, valid = _ragged(batch, m, k, n, dtype)
    a, ends = padded[valid], sizes.cumsum(0).int()

    def check(got: Any, _turn: int) -> float:
        if got.ndim == 2:
            got = got.new_zeros((batch, m, n)).index_put((valid,), got)
        return _error(got, padded, b)

    calls: dict[str, _Call] = {"slantile": lambda _: st.grouped_matmul(a, b, sizes)}
    if masked:
        calls["slantile"] = lambda _: st.masked_bmm(padded, b, lengths=sizes)
        calls["padded bmm"] = lambda _: padded.bmm(b)
    if torch.cuda.get_device_capability() == (9, 0):  # elsewhere it reads the sizes on the host
        calls["_grouped_mm"] = lambda _: torch._grouped_mm(a, b, offs=ends)
    return _case(calls, check, 2 * len(a) * k * n)


def _ceiling(name: str, unit: str, call: _Call, work: float) -> Ceiling:
    run = _replayed(call, 4)

    def sample(_seconds: float) -> float:
        start = time.perf_counter()
        run(0)
        return 4 * work / (time.perf_counter() - start)

    sample(0)
    return Ceiling(name, unit, sample, uses_threads=False)


@functools.cache
def _ceilings(side: int = 8192) -> tuple[Ceiling, Ceiling]:
    x, y = _normal(2, 4, side, side, dtype="bfloat16")
    return (
        # In a graph, `copy_` goes to the copy engines, which are slower than a kernel.
        _ceiling("copy", "GB/s", lambda _: _torch().neg(x, out=y), 2 * x.nbytes),
        _ceiling("tensor cores", "GFLOP/s", lambda _: x[0] @ x[1], 2 * side**3),
    )


def flat_quant(tokens: int, m: int, n: int, _session: Session, dtype: str) -> Case:
    torch = _torch()
    x, p1, p2 = (_normal(*shape, dtype=dtype) for shape in ((tokens, m, n), (m, m), (n, n)))
    exact = (p1.double() @ (x[:_CHECKED_ROWS].double() @ p2.double()).to(x.dtype).double()).flatten(
        1
    )

    def by_torch(x: Any) -> tuple[Any, Any]:
        z = (p1 @ (x @ p2)).flatten(1).float()
        scales = z.abs().amax(1) / 7
        codes = (z / scales[:, None]).round().clamp(-8, 7).to(torch.int8)
        return (codes[:, 0::2] & 15 | codes[:, 1::2] << 4).view(torch.uint8), scales

    def check(got: Any, _turn: int) -> float:
        codes, scales = got if isinstance(got, tuple) else (got.codes, got.scales)
        first = st.Quantized(codes[: len(exact)], scales[: len(exact)], "int4", tuple(exact.shape))
        steps = (st.dequantize(first) - exact).abs() / (exact.abs().amax(1, keepdim=True) / 7)
        return float(steps.nan_to_num(float("inf")).max()) / 0.6

    compiled = torch.compile(by_torch, dynamic=False)
    calls: dict[str, _Call] = {
        "slantile": lambda _: st.flat_quant(x, p1, p2),
        "torch.compile": lambda _: compiled(x),
    }
    case = _case(calls, check, 2 * tokens * m * n * (m + n))
    copy, tensor_cores = _ceilings()
    case.ceilings = {copy: _CALLS * (x.nbytes + x.numel() / 2), tensor_cores: case.work}
    return case


def quant_matmul(m: int, k: int, n: int, format: str, _session: Session, dtype: str) -> Case:
    xq = st.quantize(_normal(m, k, dtype=dtype), format)
    packed = [
        st.quantize(_normal(n, k, dtype=dtype), "int4" if format == "int8" else format)
        for _ in range(_copies(m, k * n // 2))
    ]
    x, w = st.dequantize(xq), st.dequantize(packed[0]).T
    narrow = getattr(_torch(), dtype)
    a, weights = x.to(narrow), [st.dequantize(each).to(narrow).T for each in packed]
    calls: dict[str, _Call] = {
        "slantile": lambda i: st.quant_matmul(xq, packed[i % len(packed)], out_dtype=dtype),
        "cuBLAS": lambda i: a @ weights[i % len(weights)],
    }
    case = _case(
        calls, lambda got, _turn: _error(got, x, w), 2 * m * k * n, max(_CALLS, len(packed))
    )
    case.contenders[1] = dataclasses.replace(
        case.contenders[1], check=lambda got, _turn: _error(got, a, weights[0])
    )
    case.unit = "GOP/s"
    return case


def dot(size: int, _session: Session, dtype: str) -> Case:
    x, y = _normal(2, size, dtype=dtype)
    products = x.double() * y.double()
    exact, allowed = float(products.sum()), 1e-6 * float(products.abs().sum())
    calls: dict[str, _Call] = {"slantile": lambda _: st.dot(x, y), "cuBLAS": lambda _: x.dot(y)}
    case = _case(calls, lambda got, _turn: abs(float(got) - exact) / allowed, 2 * x.nbytes)
    case.unit = "GB/s"
    return case


def rows() -> Iterator[Row]:
    def row(kind: str, build: Callable[..., Case], shape: tuple[int, ...], *options: object) -> Row:
        name = f"{kind}-{'x'.join(map(str, shape))}"
        return Row(name, functools.partial(build, *shape, *options), default=kind != "general")

    for shape, layout in (((2048, 7168, 16384), "row"), ((4096, 4096, 4096), "col")):
        yield row("matmul", matmul, shape, layout, False)
        yield row("general", matmul, shape, layout, True)
    for shape in ((512, 4096, 4096), (16, 4096, 14336)):
        yield row("matmul", matmul, shape, "col", False)
    for batch in (
        (64, 512, 128, 128),
        (64, 128, 768, 768),
        (32, 64, 2048, 1408),
        (16, 2048, 2048, 2048),
    ):
        yield row("masked", ragged, batch, True)
        yield row("grouped", ragged, batch, False)
    for factors in ((64, 64), (112, 128)):
        yield row("flat", flat_quant, (16384, *factors))
    for kind, format in (("quant", "int4"), ("w4a8", "int8"), ("mxfp4", "mxfp4")):
        for m, n in (
            (1, 14336),
            (16, 14336),
            (64, 14336),
            (2048, 14336),
            (16, 4096),
            (64, 4096),
            (128, 4096),
        ):
            yield row(kind, quant_matmul, (m, 4096, n), format)
    yield Row("dot-2^28", functools.partial(dot, 2**28), ("float32",))
