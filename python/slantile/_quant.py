"""The values that the quantised operators deal in."""

import dataclasses
import math
import operator
from typing import Any

_LARGEST_FACTOR = 256


@dataclasses.dataclass(frozen=True, eq=False)
class Quantized:
    """Rows of H values as codes and scales. The operator that takes it checks the fields.

    format   codes                    scales
    int4     uint8 [T, ceil(H / 2)]   float32 [T]
    int8     int8 [T, H]              float32 [T]
    mxfp4    uint8 [T, ceil(H / 2)]   uint8 [T, ceil(H / 32)]
    """

    codes: Any
    scales: Any
    format: str
    shape: tuple[int, int]


@dataclasses.dataclass(frozen=True, eq=False)
class PackedQuantized:
    """4-bit weights as `pack` lays them out: the same bytes, with 16 rows interleaved.

    Both arrays are contiguous uint8, and are the same on every processor.
    """

    codes: Any
    scales: Any
    format: str
    shape: tuple[int, int]


@dataclasses.dataclass(frozen=True, kw_only=True)
class FlatPlan:
    """How `flat_quant` goes through its tokens. No field changes a bit of the result."""

    strategy: str  # "scalar", "batched", "resident" or "split"
    tokens_per_pass: int
    strip_cols: int
    threads_per_token: int
    threads: int
    scratch_bytes: int


def flat_factors(size: int) -> tuple[int, int]:
    """The most nearly square M <= N <= 256 whose product is `size`."""
    size = operator.index(size)
    if 1 <= size <= _LARGEST_FACTOR**2:
        m = next(m for m in range(math.isqrt(size), 0, -1) if size % m == 0)
        if size // m <= _LARGEST_FACTOR:
            return m, size // m
    raise ValueError(
        f"size is {size}; expected a product of two factors from 1 to {_LARGEST_FACTOR}"
    )
