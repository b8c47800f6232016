"""The other libraries, and each one's ways to multiply two matrices.

Doubts are settled in a peer's favour. Its arguments are prepared beforehand, it converts into
buffers that it keeps, with the fastest converter installed, and it may leave its result in float32.
"""

import contextlib
import dataclasses
import functools
import importlib
import importlib.metadata
from collections.abc import Callable, Collection, Iterator
from typing import Any, TypeAlias

import numpy as np
from threadpoolctl import threadpool_limits

from slantile.bench.data import DTYPES, SHORT_NAMES, Array, aligned
from slantile.bench.ggml import Ggml
from slantile.bench.mkl import Mkl

LIBRARIES = ("torch", "mkl", "numpy", "ggml")
MKL_SGEMM = "MKL sgemm"

# bind(a, b) gives a call that writes a @ b to its argument.
Bind: TypeAlias = Callable[[Array, Array], Callable[[Any], object]]


@dataclasses.dataclass(frozen=True)
class Method:
    name: str
    bind: Bind
    out_dtype: np.dtype[Any] = DTYPES["float32"]
    adopt: Callable[[Array], Any] = lambda out: out  # makes the kind of array that it writes to


class Peers:
    """Those of the wanted libraries that are installed, all set to the same number of threads."""

    def __init__(self, wanted: Collection[str], threads: int) -> None:
        self.torch: Any = None
        self.mkl: Mkl | None = None
        self.ggml: Ggml | None = None
        self.numpy = "numpy" in wanted
        threadpool_limits(threads, user_api="blas")
        # torch first: it has an MKL of its own, and would otherwise bind to parts of the other.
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
        return versions | ({"ggml": self.ggml.version} if self.ggml else {})

    def tensor(self, array: Array) -> Any:
        """The same memory, for torch."""
        if array.dtype == DTYPES["bfloat16"]:
            return self.torch.from_numpy(array.view(np.int16)).view(self.torch.bfloat16)
        return self.torch.from_numpy(array)

    def methods(self, a: Array, b: Array, *, prepacked: bool = False) -> Iterator[Method]:
        """Ways to multiply matrices of this type, and at most of these sizes."""
        narrow = a.dtype != np.float32
        short = SHORT_NAMES[a.dtype.name]
        buffers = [aligned((each.size if narrow else 0,), np.float32) for each in (a, b)]

        def widening(bind: Bind, by_torch: bool = self.torch is not None) -> Bind:
            copier = self._torch_copy if by_torch else _numpy_copy
            return functools.partial(_bind_widened, bind, copier, buffers) if narrow else bind

        if self.torch:
            yield Method(f"torch {short}", self._bind_torch, a.dtype, self.tensor)
            if narrow:
                yield Method("torch f32", widening(self._bind_torch), adopt=self.tensor)
        if self.mkl:
            if narrow:
                yield Method(f"MKL {short}", self.mkl.gemm)
            yield Method(MKL_SGEMM, widening(self.mkl.gemm))
        if self.mkl and prepacked:
            pack = functools.partial(self.mkl.gemm, prepack=True)
            if narrow:
                yield Method(f"MKL {short} packed", pack)
            yield Method(
                f"{MKL_SGEMM} packed",
                lambda a, b: widening(pack)(a, b.astype(np.float32, copy=False)),
            )
        if self.numpy:
            yield Method("NumPy f32", widening(_bind_numpy, by_torch=False))
        if self.numpy and self.torch and narrow:
            # torch converts faster, but its workers then spin on the cores that OpenBLAS needs.
            yield Method("torch+NumPy", widening(_bind_numpy))

    def _bind_torch(self, a: Array, b: Array) -> Callable[[Any], object]:
        left, right, matmul = self.tensor(a), self.tensor(b), self.torch.matmul
        return lambda out: matmul(left, right, out=out)

    def _torch_copy(self, to: Array, source: Array) -> Callable[[], object]:
        return functools.partial(self.tensor(to).copy_, self.tensor(source))


def _bind_numpy(a: Array, b: Array) -> Callable[[Any], object]:
    return functools.partial(np.matmul, a, b)


def _numpy_copy(to: Array, source: Array) -> Callable[[], object]:
    return functools.partial(np.copyto, to, source)


def _bind_widened(
    bind: Bind,
    copier: Callable[[Array, Array], Callable[[], object]],
    buffers: list[Array],
    *operands: Array,
) -> Callable[[Any], object]:
    wide, copies = [], []
    for operand, buffer in zip(operands, buffers, strict=True):
        if operand.dtype == np.float32:
            wide.append(operand)
            continue
        front = buffer[: operand.size]
        wide.append(front.reshape(operand.shape, order="C" if operand.flags.c_contiguous else "F"))
        copies.append(copier(wide[-1], operand))
    multiply = bind(*wide)

    def run(out: Any) -> None:
        for copy in copies:
            copy()
        multiply(out)

    return run
