"""The other libraries, and each one's ways to multiply two matrices.

The comparison favours the peers. Their arguments are prepared beforehand, they convert into buffers
that they keep, with the fastest converter installed, and they may leave their result in float32.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.metadata
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from slantile.bench.data import DTYPES, SHORT_NAMES, Array, aligned
from slantile.bench.ggml import Ggml
from slantile.bench.mkl import Mkl

LIBRARIES = ("torch", "mkl", "numpy", "ggml")

# bind(a, b) prepares a call that computes a @ b and takes the output as its argument.
Bind: TypeAlias = Callable[[Array, Array], Callable[[Any], object]]


@dataclasses.dataclass(frozen=True)
class Method:
    """One library's way to multiply two matrices."""

    name: str
    bind: Bind
    out_dtype: np.dtype[Any] = DTYPES["float32"]
    wrap: Callable[[Array], Any] = lambda out: out  # turns the output into the library's array type
    allocates: bool = False  # whether the call ignores its argument and returns a new result


class Peers:
    """Those of the wanted libraries that are installed, all set to the same number of threads."""

    def __init__(self, wanted: Collection[str], threads: int) -> None:
        self.torch: Any = None
        self.mkl: Mkl | None = None
        self.ggml: Ggml | None = None
        self.numpy = "numpy" in wanted
        threadpool_limits(threads, user_api="blas")
        # torch loads first: it contains an MKL, and would otherwise bind to the other's symbols.
        if "torch" in wanted:
            with contextlib.suppress(ModuleNotFoundError):
                self.torch = importlib.import_module("torch")
                self.torch.set_num_threads(threads)
        if "mkl" in wanted:
            with contextlib.suppress(ModuleNotFoundError):
                self.mkl = Mkl(threads)
        if "ggml" in wanted:
            with contextlib.suppress(ModuleNotFoundError):
                self.ggml = Ggml(threads)

    @property
    def versions(self) -> dict[str, str]:
        packages = [name for name in LIBRARIES if name != "ggml" and getattr(self, name)]
        versions = {name: importlib.metadata.version(name) for name in packages}
        for pool in threadpool_info():
            # OpenBLAS falls back to older kernels on a processor that it does not recognise.
            if self.numpy and pool["internal_api"] == "openblas":
                versions["OpenBLAS"] = f"{pool['version']} ({pool['architecture']} kernels)"
        return versions | ({"ggml": self.ggml.version} if self.ggml else {})

    def caveats(self) -> Iterator[str]:
        """What a reader must know to judge the ratios."""
        yield (
            "A peer marked 'via f32' first converts its 16-bit operands to float32. The conversion "
            "is timed, and with few rows it is most of that peer's time."
        )
        if self.numpy and not self.torch:
            yield (
                "NumPy has no fast 16-bit product, so these ratios overstate slantile's lead. "
                "For the fastest peers, run again after: pip install torch mkl"
            )

    def tensor(self, array: Array) -> Any:
        """Returns a torch tensor that shares the array's memory."""
        if array.dtype == DTYPES["bfloat16"]:
            return self.torch.from_numpy(array.view(np.int16)).view(self.torch.bfloat16)
        return self.torch.from_numpy(array)

    def methods(self, a: Array, b: Array, *, prepacked: bool = False) -> Iterator[Method]:
        """Yields every way to multiply matrices of this type and of at most these sizes.

        With `prepacked`, a peer may also convert and pack `b` outside the timed call.
        """
        is_16_bit = a.dtype != np.float32
        short = SHORT_NAMES[a.dtype.name]
        f32 = "via f32" if is_16_bit else "f32"
        buffers = [aligned((each.size if is_16_bit else 0,), np.float32) for each in (a, b)]

        def via_f32(bind: Bind, by_torch: bool = self.torch is not None) -> Bind:
            copier = self._torch_copy if by_torch else _numpy_copy
            return functools.partial(_bind_via_f32, bind, copier, buffers)

        def packed_f32(bind: Bind) -> Bind:
            return lambda a, b: via_f32(bind)(a, b.astype(np.float32, copy=False))

        if self.torch:
            yield Method(f"torch {short}", self._bind_torch, a.dtype, self.tensor)
            if is_16_bit:
                yield Method(f"torch {f32}", via_f32(self._bind_torch), wrap=self.tensor)
        # torch.matmul gives float32 to MKL, which is much slower than oneDNN on AMD's processors.
        if self.torch and self.torch.backends.mkldnn.is_available():
            bind = functools.partial(self._bind_onednn, prepack=prepacked)
            suffix = " packed" if prepacked else ""
            if is_16_bit and self._onednn_supports(a.dtype.name):
                yield Method(f"oneDNN {short}{suffix}", bind, allocates=True)
            converting = packed_f32(bind) if prepacked else via_f32(bind)
            yield Method(f"oneDNN {f32}{suffix}", converting, allocates=True)
        if self.mkl:
            if is_16_bit:
                yield Method(f"MKL {short}", self.mkl.gemm)
            yield Method(f"MKL {f32}", via_f32(self.mkl.gemm))
        if self.mkl and prepacked:
            pack = functools.partial(self.mkl.gemm, prepack=True)
            if is_16_bit:
                yield Method(f"MKL {short} packed", pack)
            yield Method(f"MKL {f32} packed", packed_f32(pack))
        if self.numpy:
            yield Method(f"NumPy {f32}", via_f32(_bind_numpy, by_torch=False))
        if self.numpy and self.torch and is_16_bit:
            # torch converts faster, but its workers then spin on the cores that OpenBLAS needs.
            yield Method(f"torch+NumPy {f32}", via_f32(_bind_numpy))

    def _onednn_supports(self, dtype: str) -> bool:
        name = {"bfloat16": "bf16", "float16": "fp16"}[dtype]
        return bool(getattr(self.torch.ops.mkldnn, f"_is_mkldnn_{name}_supported")())

    def _bind_onednn(self, a: Array, b: Array, *, prepack: bool) -> Callable[[Any], object]:
        """Uses the operators that torch.compile emits for a linear layer on the CPU."""
        ops, x, weight = self.torch.ops.mkldnn, self.tensor(a), self.tensor(b).T
        if prepack:
            weight = ops._reorder_linear_weight(weight, len(a))
        linear = ops._linear_pointwise.default
        return lambda _out: linear(x, weight, None, "none", [], "")

    def _bind_torch(self, a: Array, b: Array) -> Callable[[Any], object]:
        left, right, matmul = self.tensor(a), self.tensor(b), self.torch.matmul
        return lambda out: matmul(left, right, out=out)

    def _torch_copy(self, to: Array, source: Array) -> Callable[[], object]:
        return functools.partial(self.tensor(to).copy_, self.tensor(source))


def _bind_numpy(a: Array, b: Array) -> Callable[[Any], object]:
    return functools.partial(np.matmul, a, b)


def _numpy_copy(to: Array, source: Array) -> Callable[[], object]:
    return functools.partial(np.copyto, to, source)


def _bind_via_f32(
    bind: Bind,
    copier: Callable[[Array, Array], Callable[[], object]],
    buffers: list[Array],
    *operands: Array,
) -> Callable[[Any], object]:
    converted, copies = [], []
    for operand, buffer in zip(operands, buffers, strict=True):
        if operand.dtype == np.float32:
            converted.append(operand)
            continue
        front = buffer[: operand.size]
        converted.append(
            front.reshape(operand.shape, order="C" if operand.flags.c_contiguous else "F")
        )
        copies.append(copier(converted[-1], operand))
    multiply = bind(*converted)

    def run(out: Any) -> object:
        for copy in copies:
            copy()
        return multiply(out)

    return run if copies else multiply
