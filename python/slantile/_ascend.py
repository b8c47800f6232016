"""Reads FlatQuant checkpoints in vllm-ascend's layout, without torch. See docs/checkpoints.md."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from slantile import _core
from slantile._architectures import Layer, Site
from slantile._files import read_json_object
from slantile._formats import FORMATS
from slantile._quant import Quantized
from slantile._reader import Reader, StoredSite
from slantile._tensors import FLOATS, Array, TensorFiles, bfloat16

DESCRIPTION = "quant_model_description.json"
_INT4, _MXFP4, _INT8 = "W4A4_FLATQUANT_DYNAMIC", "W4A4_MXFP4_FLATQUANT", "W8A8_DYNAMIC"
_KINDS = (_INT4, _MXFP4, _INT8, "FLOAT")
# The exporter writes these tensors whether it needs them or not. Zeros change nothing.
_ZEROS = {
    ".weight_offset": "symmetric weights, with no zero point",
    "norm.bias": "norms with no bias",
}


def _transform_alike(a: StoredSite, b: StoredSite) -> bool:
    alike = (a.activations, a.clip_ratio) == (b.activations, b.clip_ratio)
    return alike and np.array_equal(a.p1, b.p1) and np.array_equal(a.p2, b.p2)


class AscendReader(Reader):
    def __init__(self, folder: Path) -> None:
        path = folder / DESCRIPTION
        # A layer's type is that of its weight.
        self._kinds = {
            n: kind for n, kind in read_json_object(path).items() if n.endswith(".weight")
        }
        for name, kind in self._kinds.items():
            if kind not in _KINDS:
                raise ValueError(
                    f"{path}: {name} is of type {kind}, which is not supported; "
                    f"expected {', '.join(_KINDS)}"
                )
        super().__init__(TensorFiles(folder, sorted(folder.glob("*.safetensors"))))
        if not self.tensors.files:
            raise ValueError(f"{folder} has {DESCRIPTION}, but no .safetensors file")
        for ending, expected in _ZEROS.items():
            for name in (name for name in self.tensors.files if name.endswith(ending)):
                if self.tensors.mapped(name, None, (*FLOATS, "int8", "int32")).any():
                    raise ValueError(f"{folder}: {name} is not zero; expected {expected}")

    def _integers(self, name: str, shape: Sequence[int]) -> tuple[Array, Array]:
        codes = self.tensors.mapped(name, shape, ["int8"])
        return codes, self.tensors.floats(f"{name}_scale", [shape[0], 1])

    def _factors(self, layer: Layer) -> tuple[Array, Array]:
        names = f"{layer.name}.left_trans", f"{layer.name}.right_trans"
        if names[1] in self.tensors:
            left, right = self.tensors.factors(*names, layer.inputs)
        else:
            left = self.tensors.floats(names[0], None)
            if left.ndim != 2 or not 0 < len(left) == left.shape[1] or layer.inputs % len(left):
                raise ValueError(
                    f"{self.folder}: {names[0]} has shape {list(left.shape)}; expected a square "
                    f"whose size divides {layer.inputs}"
                )
            right = np.eye(layer.inputs // len(left), dtype=np.float32)
        return np.ascontiguousarray(left.T), right

    def _site(self, layer: Layer, kind: str) -> StoredSite:
        name, shape = layer.name, (layer.outputs, layer.inputs)
        if kind == _MXFP4:
            self.tensors.unread.discard(f"{name}.clip_ratio")
            traits = FORMATS["mxfp4"]
            codes = self.tensors.mapped(layer.weight, traits.code_shape(*shape), ["uint8"])
            scales = self.tensors.mapped(
                f"{layer.weight}_scale", traits.scale_shape(*shape), ["uint8"]
            )
            weight, clip_ratio = Quantized(codes, scales, "mxfp4", shape), 1.0
        else:
            codes, scales = self._integers(layer.weight, shape)
            if codes.min() < -8 or codes.max() > 7:
                raise ValueError(f"{self.folder}: {layer.weight} has codes outside -8 to 7")
            weight = Quantized.from_integers(codes, scales[:, 0], "int4")
            clip_ratio = self.tensors.floats(f"{name}.clip_ratio", [1]).item()
        biases = {layer: self.tensors.floats(f"{name}.bias", shape[:1])} if layer.bias else {}
        return StoredSite(
            {layer: _core.pack(weight)}, biases, *self._factors(layer), weight.format, clip_ratio
        )

    def sites(self) -> Iterator[StoredSite]:
        places = {
            layer.weight: (site, layer)
            for site in self.description.sites()
            for layer in site.layers
            if not layer.experts
        }
        sites: dict[Site, dict[Layer, str]] = {}
        for tensor, kind in self._kinds.items():
            if kind in (_INT4, _MXFP4):
                if tensor not in places:
                    raise ValueError(
                        f"{self.folder} quantises {tensor.removesuffix('.weight')}, which is no "
                        "linear layer of its model, or is a router or an expert"
                    )
                site, layer = places[tensor]
                sites.setdefault(site, {})[layer] = kind
        for kinds in sites.values():
            # Each layer has its own copy of the transform, and the copies may differ.
            first, *others = (self._site(layer, kind) for layer, kind in kinds.items())
            if all(_transform_alike(first, other) for other in others):
                while others:
                    first.biases.update(others[0].biases)
                    first.weights.update(others.pop(0).weights)
            yield from (first, *others)

    def parts(self, name: str, shape: Sequence[int]) -> list[Array]:
        if self._kinds.get(name) == _INT8:
            codes, scales = self._integers(name, shape)
            return [(codes * scales).astype(bfloat16())]
        return super().parts(name, shape)
