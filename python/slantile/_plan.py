"""The values that `plan`, `candidates` and `tune` deal in."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True, kw_only=True)
class Plan:
    """How a product is cut up and shared out. No field changes a bit of the result.

    Plans are equal if they run the same way: `scratch_bytes` and `tuned` are reports, which
    neither comparison nor the library reads.
    """

    kernel: str  # "tiled", "stream" or "direct"; on CUDA, "tiled", "stream" or "hopper"
    tile_m: int
    tile_n: int
    block_m: int
    block_n: int
    block_k: int
    order: str  # "row", "panel" or "diagonal"
    group: int
    threads: int
    scratch_bytes: int = dataclasses.field(default=0, compare=False)
    tuned: bool = dataclasses.field(default=False, compare=False)

    def replace(self, **changes: Any) -> "Plan":
        """A copy with some fields changed. It is checked by the operator that it is passed to."""
        return dataclasses.replace(self, **{"tuned": False, **changes})


@dataclasses.dataclass(frozen=True)
class Trial:
    """One measurement by `tune`: the plan's median time so far, and how far tuning has come."""

    plan: Plan
    seconds: float
    done: int
    total: int
