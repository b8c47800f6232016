"""Pads an MLP whose width has no two factors for a transform. Channels of zeros change nothing."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from torch import Tensor
from torch.nn import functional

from slantile import _folders
from slantile._architectures import ARCHITECTURES, DOWN, EXPERT_LAYERS, describe, read_fields
from slantile._quant import flat_factors
from slantile.models.reader import Reader

_STEP, _MOST_PADDING = 32, 1024


def _factorable(width: int) -> int:
    """`width`, or the next multiple of 32 that has the factors, if it has none itself."""
    for size in (width, *range(width + -width % _STEP, width + _MOST_PADDING, _STEP)):
        with contextlib.suppress(ValueError):
            flat_factors(size)
            return size
    return width


class WidenedReader(Reader):
    """`changes` has the fields of the config that differ from the folder's. Usually none do."""

    def __init__(self, folder: Path) -> None:
        super().__init__(_folders.open_reader(folder))
        self._shapes = self.description.parameters()
        self.changes: dict[str, int] = {}
        mixture = ARCHITECTURES[self.description.model_type].mixture
        for block in self.description.blocks:
            key = mixture.width if mixture and block.router else "intermediate_size"
            if (width := _factorable(block.sites[DOWN].inputs)) != block.sites[DOWN].inputs:
                self.changes[key] = width
        path = folder / _folders.CONFIG
        self.description = describe(read_fields(path) | self.changes, path)

    def parameter(self, name: str, shape: Sequence[int], copy: bool = True) -> Tensor:
        stored = super().parameter(name, self._shapes[name], copy)
        if stored.shape == tuple(shape):
            return stored
        if name.endswith(EXPERT_LAYERS[0]):
            halves = stored.unflatten(1, (2, -1))
            return functional.pad(halves, (0, 0, 0, shape[1] // 2 - halves.shape[2])).flatten(1, 2)
        extra = [size - old for size, old in zip(shape, stored.shape, strict=True)]
        return functional.pad(stored, [side for each in reversed(extra) for side in (0, each)])
