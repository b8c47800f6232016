"""The base class of the checkpoint readers, which by itself reads an unquantised model."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from slantile._architectures import Model, read_model
from slantile._quant import Quantized
from slantile.models import rounding, storage
from slantile.models.layers import QuantizedExperts, QuantizedLayer

# A group is the layers that share an input and a transform, by their names in the model.
Group = dict[str, QuantizedLayer]
# A site of experts has one entry, under the name of its `Layer` in the description.
ExpertGroup = dict[str, QuantizedExperts]


class Reader:
    def __init__(self, folder: Path, files: Iterable[Path]) -> None:
        self.folder = folder
        self.tensors = storage.Tensors(folder, files)

    @functools.cached_property
    def description(self) -> Model:
        return read_model(self.folder)

    def groups(self, model: Any) -> Iterator[Group]:
        """The quantised layers. `model`, which has no weights yet, gives their shapes."""
        return iter(())

    def parameter(self, name: str, shape: Sequence[int]) -> Tensor:
        """A parameter that is not quantised, by its name in `description`, however it is stored."""
        stored = self.description.stored_as(name, tuple(shape), self.tensors)
        parts = [self.tensors.get(*part) for part in stored.items()]
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(*shape)

    def linear(self, model: Any, name: str) -> nn.Linear:
        try:
            layer = model.get_submodule(name)
        except AttributeError:
            layer = None
        if not isinstance(layer, nn.Linear):
            raise ValueError(
                f"{self.folder} quantises {name}, which is no linear layer of its model"
            )
        return layer

    def bias(self, name: str, layer: nn.Linear) -> Tensor | None:
        shape = [layer.out_features]
        return None if layer.bias is None else self.tensors.get(f"{name}.bias", shape)

    def mxfp4_weight(self, codes: str, scales: str, layer: nn.Linear) -> Quantized:
        rows, cols = layer.out_features, layer.in_features
        return Quantized(
            self.tensors.get(codes, [rows, -(-cols // 2)], [torch.uint8]),
            self.tensors.get(scales, [rows, -(-cols // rounding.MX_BLOCK)], [torch.uint8]),
            "mxfp4",
            (rows, cols),
        )

    def factors(self, left: str, right: str, layer: nn.Linear) -> tuple[Tensor, Tensor]:
        p1, p2 = self.tensors.get(left, None), self.tensors.get(right, None)
        square = all(p.ndim == 2 and p.shape[0] == p.shape[1] for p in (p1, p2))
        if not square or len(p1) * len(p2) != layer.in_features:
            raise ValueError(
                f"{self.folder}: {left} and {right} have shapes {list(p1.shape)} and "
                f"{list(p2.shape)}; expected squares whose sizes multiply to {layer.in_features}"
            )
        return p1, p2


def plain(folder: Path) -> Reader:
    """The reader of an unquantised Hugging Face model."""
    return Reader(folder, storage.tensor_files(folder, "model"))
