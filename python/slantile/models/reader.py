"""A model's folder as torch tensors."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from slantile import _reader
from slantile._quant import PackedExperts, PackedQuantized
from slantile.models.layers import QuantizedExperts, QuantizedLayer, QuantizedTable
from slantile.models.storage import as_tensor

# A group is the layers that share an input and a transform, by their names in the model.
Group = dict[str, QuantizedLayer]
# A site of experts has one entry, under the name of its `Layer` in the description.
ExpertGroup = dict[str, QuantizedExperts]


def _in_torch(weight: PackedQuantized | PackedExperts) -> Any:
    codes, scales = torch.as_tensor(weight.codes), torch.as_tensor(weight.scales)
    return dataclasses.replace(weight, codes=codes, scales=scales)


class Reader:
    def __init__(self, stored: _reader.Reader) -> None:
        self._stored = stored
        self.folder, self.tensors = stored.folder, stored.tensors
        self.description = stored.description

    def groups(self) -> Iterator[Group | ExpertGroup]:
        """The quantised layers."""
        for site in self._stored.sites():
            p1, p2 = as_tensor(site.p1), as_tensor(site.p2)
            shared = (p1, p2, site.activations, site.clip_ratio, site.dst_max)
            weights = {layer: _in_torch(weight) for layer, weight in site.weights.items()}
            biases = {layer: as_tensor(bias) for layer, bias in site.biases.items()}
            if any(layer.experts for layer in weights):
                yield {layer.name: QuantizedExperts(w, *shared) for layer, w in weights.items()}
            else:
                yield {
                    layer.name: QuantizedLayer(weight, biases.get(layer), *shared)
                    for layer, weight in weights.items()
                }

    def table(self) -> QuantizedTable | None:
        """The embedding, if it is quantised."""
        if (table := self._stored.table()) is None:
            return None
        floats = map(as_tensor, (table.p1, table.p2, table.scale))
        return QuantizedTable(_in_torch(table.weight), *floats)

    def channel_scales(self) -> dict[str, Tensor]:
        return {name: as_tensor(scale) for name, scale in self._stored.channel_scales().items()}

    def parameter(self, name: str, shape: Sequence[int], copy: bool = True) -> Tensor:
        """A parameter that is not quantised, by its name in `description`, however it is stored.

        Without `copy` it may be a view, which keeps in memory all that was read of its file.
        """
        parts = [as_tensor(part) for part in self._stored.parts(name, shape)]
        return (torch.cat(parts) if copy or len(parts) > 1 else parts[0]).view(*shape)
