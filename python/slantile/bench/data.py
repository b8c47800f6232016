"""Random operands, and the check of a result against float64."""

import functools
import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "float16": np.dtype(np.float16),
    "float32": np.dtype(np.float32),
}
SHORT_NAMES = {"bfloat16": "bf16", "float16": "f16", "float32": "f32"}

_POOL = 2**21
_RUN = 65521
_CHECKED_ROWS = 48
_CHECKED_COLS = 384
# This is a share of sum(|a * b|). With random signs, float32 sums in any order stay far below it.
_SUM_TOLERANCE = 2e-6


def aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Returns zeros that are aligned to a cache line, as in a framework, and already paged in."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.full(size + 64, 0, np.uint8)
    start = -memory.ctypes.data % 64
    return memory[start : start + size].view(dtype).reshape(shape)


@functools.cache
def _pool(dtype: str) -> Array:
    return np.random.default_rng(0).standard_normal(_POOL, np.float32).astype(DTYPES[dtype])


def normal(shape: tuple[int, ...], dtype: str, seed: int) -> Array:
    """Copies runs of normal values from a pool, since drawing every value would take seconds."""
    array = aligned(shape, DTYPES[dtype])
    flat = array.reshape(-1)
    rng = np.random.default_rng(seed)
    for start in range(0, flat.size, _RUN):
        run = flat[start : start + _RUN]
        run[:] = _pool(dtype)[rng.integers(_POOL - _RUN) :][: run.size]
    return array


def to_numpy(result: Any) -> Array:
    if isinstance(result, np.ndarray):
        return result
    dtype = DTYPES[str(result.dtype).removeprefix("torch.")]
    array: Array = result.float().numpy().astype(dtype, copy=False)
    return array


def _sample_indices(count: int, most: int) -> Array:
    """The sample includes the first and last index, because tiles are partial at the edges."""
    if count <= most:
        return np.arange(count)
    return np.unique([0, count - 1, *np.random.default_rng(count).integers(count, size=most)])


def product_error(result: Any, a: Array, b: Array) -> float:
    """The largest error in sampled rows and columns of a @ b, as a multiple of what is allowed:
    one rounding, to the result's type, of a float32 sum."""
    got = to_numpy(result)
    if got.shape != (a.shape[0], b.shape[1]):
        return math.inf
    rows, cols = (
        _sample_indices(got.shape[0], _CHECKED_ROWS),
        _sample_indices(got.shape[1], _CHECKED_COLS),
    )
    left, right = a[rows].astype(np.float64), b[:, cols].astype(np.float64)
    exact = left @ right
    limits = ml_dtypes.finfo(got.dtype)  # type: ignore[no-untyped-call]
    allowed = (
        np.abs(exact) * float(limits.eps) / 2
        + np.abs(left) @ np.abs(right) * _SUM_TOLERANCE
        + float(limits.smallest_subnormal)
    )
    errors = np.abs(got[np.ix_(rows, cols)].astype(np.float64) - exact) / allowed
    return math.inf if np.isnan(errors).any() else float(errors.max(initial=0))
