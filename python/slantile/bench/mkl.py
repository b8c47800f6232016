"""MKL from the Python package `mkl`, through ctypes."""

import ctypes
import importlib.metadata
from collections.abc import Callable
from typing import Any

import numpy as np

from slantile.bench.data import Array, aligned

_ROW_MAJOR, _AS_IS, _TRANSPOSED, _PACKED, _B_MATRIX = 101, 111, 112, 151, 162
_GNU_THREADS = 3
_ROUTINES = {"bfloat16": "gemm_bf16bf16f32", "float16": "gemm_f16f16f32", "float32": "sgemm"}


def _arguments(*values: int | float | Array) -> list[Any]:
    return [
        ctypes.c_int64(value)
        if isinstance(value, int)
        else ctypes.c_float(value)
        if isinstance(value, float)
        else value.ctypes.data_as(ctypes.c_void_p)  # keeps the array alive
        for value in values
    ]


class Mkl:
    def __init__(self, threads: int) -> None:
        files = importlib.metadata.files("mkl") or []
        paths = [file.locate() for file in files if file.name.startswith("libmkl_rt.so")]
        if not paths:
            raise ModuleNotFoundError(name="mkl")
        self._library = ctypes.CDLL(str(paths[0]))
        # MKL shares torch's OpenMP pool. A second pool would compete with it for the cores.
        self._library.MKL_Set_Threading_Layer(_GNU_THREADS)
        self._library.MKL_Set_Num_Threads(threads)

    def _function(self, name: str, returns: Any = None) -> Any:
        function = self._library[f"cblas_{name}_64"]
        function.restype = returns
        return function

    def gemm(self, a: Array, b: Array, *, prepack: bool = False) -> Callable[[Array], None]:
        """A call that writes a @ b to a float32 matrix. `b` may be column-major."""
        routine = _ROUTINES[a.dtype.name]
        (m, k), n = a.shape, b.shape[1]
        layout, ldb = (_AS_IS, n) if b.flags.c_contiguous else (_TRANSPOSED, k)
        alpha = [1.0]
        if prepack:
            size = self._function(f"{routine}_pack_get_size", ctypes.c_size_t)
            packed = aligned((size(*_arguments(_B_MATRIX, m, n, k)),), np.uint8)
            # sgemm takes alpha when it packs, and the others when they multiply.
            early, alpha = (alpha, []) if routine == "sgemm" else ([], alpha)
            self._function(f"{routine}_pack")(
                *_arguments(_ROW_MAJOR, _B_MATRIX, layout, m, n, k, *early, b, ldb, packed)
            )
            routine, layout, b = f"{routine}_compute", _PACKED, packed
        function = self._function(routine)
        leading = _arguments(_ROW_MAJOR, _AS_IS, layout, m, n, k, *alpha, a, k, b, ldb, 0.0)
        ldc = ctypes.c_int64(n)
        return lambda out: function(*leading, ctypes.c_void_p(out.ctypes.data), ldc)

    def sdot(self, x: Array, y: Array) -> Callable[[], float]:
        function = self._function("sdot", ctypes.c_float)
        arguments = _arguments(x.size, x, 1, y, 1)
        return lambda: function(*arguments)
