"""Fast 16-bit matrix multiplication whose bits do not depend on batch size or threads."""

from slantile import dist
from slantile._core import (
    NzMatrix,
    PackedMatrix,
    __version__,
    candidates,
    dot,
    from_nz,
    get_num_threads,
    grouped_matmul,
    info,
    masked_bmm,
    matmul,
    pack,
    plan,
    set_isa,
    set_num_threads,
    tile_order,
    to_nz,
    tune,
)
from slantile._plan import Plan, Trial

__all__ = [
    "NzMatrix",
    "PackedMatrix",
    "Plan",
    "Trial",
    "__version__",
    "candidates",
    "dist",
    "dot",
    "from_nz",
    "get_num_threads",
    "grouped_matmul",
    "info",
    "masked_bmm",
    "matmul",
    "pack",
    "plan",
    "set_isa",
    "set_num_threads",
    "tile_order",
    "to_nz",
    "tune",
]
