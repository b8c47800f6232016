"""Models with random weights, in the shapes of real ones and the formats of the default scheme.

The weights come from a seeded generator's integers, so they are the same on every machine.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from slantile._architectures import HEAD, Layer, Model, describe
from slantile._formats import FORMATS
from slantile._model_settings import SCHEMES, Settings
from slantile._quant import PackedQuantized, flat_factors
from slantile._reader import StoredSite, StoredTable
from slantile.bench.data import Array, aligned

_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
# These are the sizes of Llama 3.2 1B and of SmolLM2-135M.
SHAPES = {
    "random-1b": dict(zip(_SIZES, (2048, 8192, 16, 32), strict=True))
    | {"num_key_value_heads": 8, "vocab_size": 128256},
    "random-135m": dict(zip(_SIZES, (576, 1536, 30, 9), strict=True))
    | {"num_key_value_heads": 3, "vocab_size": 49152},
}
_SCHEME = SCHEMES[Settings().scheme]
# Calibration spends its spare bits much like this, for about 4.5 bits in the blocks.
_WIDER = {"k_proj": "int6", "v_proj": "int6", "o_proj": "int6", "down_proj": "int5"}


def description_of(sizes: dict[str, int]) -> Model:
    fields = {"model_type": "llama", "tie_word_embeddings": True, "max_position_embeddings": 8192}
    return describe(fields | sizes, Path("config.json"))


class RandomSource:
    """Stands in for the reader of a quantised model's folder."""

    def __init__(self, model: Model) -> None:
        self._random = np.random.default_rng(0).bit_generator
        self._sites = [self._site(site.layers) for site in model.sites()]

    def _bytes(self, shape: tuple[int, ...]) -> Array:
        values = aligned(shape, np.uint8)
        count = values.size
        values.reshape(-1)[:] = self._random.random_raw(-(-count // 8)).view(np.uint8)[:count]
        return values

    def _factor(self, size: int) -> Array:
        signs = self._bytes((size, size)) % 2 * 2.0 - 1
        return np.asarray(signs / math.sqrt(size), np.float32)

    def _weight(self, layer: Layer) -> PackedQuantized:
        name, shape = layer.name.rpartition(".")[2], (layer.outputs, layer.inputs)
        format = _SCHEME.head if name == HEAD else _WIDER.get(name, _SCHEME.weights)
        codes, scales = FORMATS[format].packed_shapes(*shape)
        scale = 1 / (2 ** FORMATS[format].bits * math.sqrt(layer.inputs))
        floats = np.full(scales[:2], scale, np.float32)
        return PackedQuantized(
            self._bytes(codes), floats.view(np.uint8).reshape(scales), format, shape
        )

    def _site(self, layers: Sequence[Layer]) -> StoredSite:
        p1, p2 = map(self._factor, flat_factors(layers[0].inputs))
        weights: Any = {layer: self._weight(layer) for layer in layers}
        return StoredSite(weights, {}, p1, p2, _SCHEME.activations)

    def sites(self) -> Iterator[StoredSite]:
        return iter(self._sites)

    def table(self) -> StoredTable:
        head = self._sites[-1]
        (weight,) = head.weights.values()
        assert isinstance(weight, PackedQuantized)
        return StoredTable(weight, head.p1, head.p2, np.full(weight.shape[1], 64, np.float32))

    def parts(self, name: str, shape: Sequence[int]) -> list[Array]:
        """Only the norms are not quantised."""
        return [np.ones(shape, np.float32)]
