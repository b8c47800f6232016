"""Inputs, a float64 reference and subprocesses, for all the tests."""

import os
import subprocess
import sys
import textwrap

import ml_dtypes
import numpy as np
from hypothesis import strategies

BF16, F16, F32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
DTYPES = (BF16, F16, F32)
TYPE_PAIRS = ((BF16, BF16), (F16, F16), (F32, F32), (F32, BF16), (F32, F16))
LAYOUTS = ("row", "col", "sliced", "reversed", "unaligned")

seeds = strategies.integers(0, 2**32 - 1)
layouts = strategies.sampled_from(LAYOUTS)
sizes = strategies.integers(0, 40) | strategies.sampled_from([63, 64, 65, 129, 257, 515])


def random(shape, dtype=BF16, seed=0):
    """`seed` may be a generator, to draw several arrays from."""
    return np.asarray(np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype)


def laid_out(x, layout):
    """A copy of `x` with other strides. Gaps between its elements hold NaN."""
    if layout == "row":
        return x.copy()
    if layout == "col":
        return x.mT.copy().mT if x.ndim > 1 else x.copy()
    if layout == "reversed":
        return np.flip(np.flip(x).copy())
    if layout == "sliced":
        view = np.full([2 * size + 1 for size in x.shape], np.nan, x.dtype)
        view = view[(slice(1, None, 2),) * x.ndim]
    else:
        view = np.ndarray(x.shape, x.dtype, np.empty(x.nbytes + 1, np.uint8), offset=1)
    view[...] = x
    return view


def wide(x):
    return np.asarray(x).astype(np.float64)


def assert_rounded_sum(result, exact, magnitude, terms):
    """`result` is one rounding of an f32 sum of `terms` values, whose sizes add to `magnitude`."""
    assert result.shape == exact.shape
    info = ml_dtypes.finfo(result.dtype)
    summing = (terms + 3) * 2.0**-24 * magnitude
    rounding = float(info.eps) / 2 * (np.abs(exact) + summing) + float(info.smallest_subnormal)
    error = np.abs(wide(result) - exact)
    assert np.all(error <= summing + rounding), f"off by up to {error.max()}"


def assert_product(result, a, b):
    a, b = wide(a), wide(b)
    assert_rounded_sum(result, a @ b, np.abs(a) @ np.abs(b), a.shape[-1])


def assert_same_bits(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    bits = f"u{actual.dtype.itemsize}"
    np.testing.assert_array_equal(actual.view(bits), expected.view(bits))


def environment(**changes):
    """This process's variables with some set, or removed by None."""
    merged = os.environ | changes
    return {name: str(value) for name, value in merged.items() if value is not None}


def run_python(*arguments, **variables):
    """What a fresh interpreter printed. The deadline turns a hang into a failure."""
    process = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=environment(**variables),
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout.strip()


def run_script(code, **variables):
    return run_python("-c", textwrap.dedent(code), **variables)
