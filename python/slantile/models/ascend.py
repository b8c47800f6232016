"""FlatQuant checkpoints in the layout that vllm-ascend reads."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from slantile._files import read_json_object
from slantile._quant import Quantized
from slantile.models import architecture, rounding
from slantile.models.layers import QuantizedLayer
from slantile.models.reader import Group, Reader

DESCRIPTION = "quant_model_description.json"
_INT4, _MXFP4, _INT8 = "W4A4_FLATQUANT_DYNAMIC", "W4A4_MXFP4_FLATQUANT", "W8A8_DYNAMIC"
_KINDS = (_INT4, _MXFP4, _INT8, "FLOAT")


def _site_of(name: str) -> str:
    """The first of the layers that take the same input as this one."""
    for site in architecture.SITES:
        for layer in site:
            if name.endswith(f".{layer}"):
                return name.removesuffix(layer) + site[0]
    return name


def _transform_alike(a: QuantizedLayer, b: QuantizedLayer) -> bool:
    alike = (a.format, a.clip_ratio) == (b.format, b.clip_ratio)
    return alike and torch.equal(a.p1, b.p1) and torch.equal(a.p2, b.p2)


class AscendReader(Reader):
    def __init__(self, folder: Path) -> None:
        path = folder / DESCRIPTION
        # The keys without a dot, such as version and model_quant_type, are about the whole file.
        self._kinds = {name: kind for name, kind in read_json_object(path).items() if "." in name}
        for name, kind in self._kinds.items():
            if kind not in _KINDS:
                raise ValueError(
                    f"{path}: {name} is of type {kind}, which is not supported; "
                    f"expected {', '.join(_KINDS)}"
                )
        super().__init__(folder, sorted(folder.glob("*.safetensors")))
        if not self.tensors.files:
            raise ValueError(f"{folder} has {DESCRIPTION}, but no .safetensors file")
        for name in self.tensors.files:
            if name.endswith(".weight_offset") and self.tensors.get(name, None, None).any():
                raise ValueError(
                    f"{folder}: {name} is not zero; expected symmetric weights, with no zero point"
                )

    def _integers(self, name: str, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
        codes = self.tensors.get(name, shape, [torch.int8])
        return codes, self.tensors.get(f"{name}_scale", [shape[0], 1]).float()

    def _layer(self, name: str, linear: nn.Linear, kind: str) -> QuantizedLayer:
        left, right = self.factors(f"{name}.left_trans", f"{name}.right_trans", linear)
        bias = self.bias(name, linear)
        if kind == _MXFP4:
            self.tensors.unread.discard(f"{name}.clip_ratio")
            weight = self.mxfp4_weight(f"{name}.weight", f"{name}.weight_scale", linear)
            return QuantizedLayer(weight, bias, left.T, right, "mxfp4")
        shape = (linear.out_features, linear.in_features)
        codes, scales = self._integers(f"{name}.weight", shape)
        if codes.min() < -8 or codes.max() > 7:
            raise ValueError(f"{self.folder}: {name}.weight has codes outside -8 to 7")
        weight = Quantized(rounding.pack_nibbles(codes), scales[:, 0], "int4", shape)
        clip_ratio = float(self.tensors.get(f"{name}.clip_ratio", [1]))
        return QuantizedLayer(weight, bias, left.T, right, "int4", clip_ratio)

    def groups(self, model: Any) -> Iterator[Group]:
        sites: dict[str, dict[str, str]] = {}
        for tensor, kind in self._kinds.items():
            if tensor.endswith(".weight") and kind in (_INT4, _MXFP4):
                name = tensor.removesuffix(".weight")
                sites.setdefault(_site_of(name), {})[name] = kind
        for site in sites.values():
            # Each layer has its own copy of the transform, and the copies may differ.
            group = {n: self._layer(n, self.linear(model, n), kind) for n, kind in site.items()}
            first = next(iter(group.values()))
            if all(_transform_alike(first, layer) for layer in group.values()):
                yield group
            else:
                yield from ({name: layer} for name, layer in group.items())

    def parameter(self, name: str, shape: Sequence[int]) -> Tensor:
        if name.endswith(".weight") and self._kinds.get(name) == _INT8:
            codes, scales = self._integers(name, shape)
            return (codes * scales).bfloat16()
        return super().parameter(name, shape)
