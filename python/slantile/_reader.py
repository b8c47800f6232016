"""The base class of the readers of a model's folder. It needs no torch."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from slantile._architectures import Layer, Model, read_model
from slantile._quant import PackedExperts, PackedQuantized
from slantile._tensors import FLOATS, Array, TensorFiles


class StoredSite(NamedTuple):
    """Quantised layers that share an input and its transform. The plain arrays are float32."""

    weights: dict[Layer, PackedQuantized | PackedExperts]
    biases: dict[Layer, Array]
    p1: Array
    p2: Array
    activations: str
    clip_ratio: float = 1.0
    dst_max: float = 0.0


class StoredTable(NamedTuple):
    """An embedding. A row w of `weight`, as a matrix, stands for (p1.T @ (w @ p2.T)) * scale."""

    weight: PackedQuantized
    p1: Array
    p2: Array
    scale: Array


class Reader:
    """By itself, this reads an unquantised model."""

    def __init__(self, tensors: TensorFiles) -> None:
        self.tensors = tensors

    @property
    def folder(self) -> Path:
        return self.tensors.folder

    @functools.cached_property
    def description(self) -> Model:
        return read_model(self.folder)

    def sites(self) -> Iterator[StoredSite]:
        """The quantised layers."""
        return iter(())

    def table(self) -> StoredTable | None:
        """The embedding, if it is quantised."""
        return None

    def channel_scales(self) -> dict[str, Array]:
        """By a group's first layer, the scales that quantising has put on its input, if known."""
        return {}

    def parts(self, name: str, shape: Sequence[int]) -> list[Array]:
        """The stored arrays whose rows in turn are those of a parameter that is not quantised.

        A matrix is mapped, and a vector is copied to float32.
        """
        if len(shape) == 1:
            return [self.tensors.floats(name, shape)]
        stored = self.description.stored_as(name, tuple(shape), self.tensors)
        return [self.tensors.mapped(*part, FLOATS) for part in stored.items()]
