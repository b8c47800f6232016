"""The modules of a loaded model, and a quantised layer as files hold it."""

import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from slantile import _core
from slantile._quant import PackedQuantized, Quantized
from slantile.models import rounding
from slantile.models.algebra import kronecker, product
from slantile.torch import FlatQuantLinear, ops
from slantile.torch.layers import affine
from slantile.torch.quant_embedding import QuantEmbedding
from slantile.torch.quant_experts import GroupedQuantLinear

Weight = Quantized | PackedQuantized


@dataclasses.dataclass(frozen=True)
class QuantizedLayer:
    """A layer as stored. `format`, `clip_ratio` and `dst_max` are those of the activations."""

    weight: Weight
    bias: Tensor | None
    p1: Tensor
    p2: Tensor
    format: str
    clip_ratio: float = 1.0
    dst_max: float = 0.0

    def module(self, dtype: torch.dtype) -> FlatQuantLinear:
        return FlatQuantLinear(
            self.weight,
            self.p1.to(dtype),
            self.p2.to(dtype),
            None if self.bias is None else self.bias.to(dtype),
            format=self.format,
            clip_ratio=self.clip_ratio,
            dst_max=self.dst_max,
        )


@dataclasses.dataclass(frozen=True)
class QuantizedExperts:
    """One projection of all the experts of a block. They share the transform and the format."""

    weights: Sequence[Weight]
    p1: Tensor
    p2: Tensor
    format: str
    clip_ratio: float = 1.0
    dst_max: float = 0.0

    def module(self, dtype: torch.dtype) -> GroupedQuantLinear:
        return GroupedQuantLinear(
            self.weights,
            self.p1.to(dtype),
            self.p2.to(dtype),
            format=self.format,
            clip_ratio=self.clip_ratio,
            dst_max=self.dst_max,
        )


@dataclasses.dataclass(frozen=True)
class QuantizedTable:
    """An embedding. A row w of `weight`, seen as a matrix, stands for (p1.T @ w @ p2.T) * scale.

    That undoes what `Transform(scale, p1, p2).of_weights` does. A tied table has the head's
    transform, and its `weight` is the same object as the head's.
    """

    weight: Weight
    p1: Tensor
    p2: Tensor
    scale: Tensor

    def module(self, dtype: torch.dtype) -> QuantEmbedding:
        packed = _core.pack(self.weight) if isinstance(self.weight, Quantized) else self.weight
        return QuantEmbedding(packed, self.p1, self.p2, self.scale, dtype)


class _Simulated(nn.Module):
    """Fake quantisation: torch rounds the tokens, and the weights are dequantised."""

    weight: Tensor
    p1: Tensor
    p2: Tensor

    def __init__(self, layer: QuantizedLayer | QuantizedExperts, weight: Tensor) -> None:
        super().__init__()
        self.format = layer.format
        self.clip = layer.clip_ratio
        if layer.format == "mxfp4":
            # dst_max 0 is the MX specification's rule, which scales the peak to just under 8.
            self.clip = 6 / (layer.dst_max or 8 - 2.0**-20)
        for name, tensor in (
            ("weight", weight),
            ("p1", layer.p1.float()),
            ("p2", layer.p2.float()),
        ):
            self.register_buffer(name, tensor)

    def _tokens(self, input: Tensor) -> Tensor:
        rows = kronecker(input.flatten(0, -2).float(), self.p1, self.p2)
        return rounding.simulate(rows, self.format, self.clip).to(self.weight.dtype)


class SimulatedLinear(_Simulated):
    """A layer whose product is in `dtype`."""

    bias: Tensor | None

    def __init__(self, layer: QuantizedLayer, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(layer, _core.dequantize(layer.weight).to(dtype))
        self.register_buffer("bias", None if layer.bias is None else layer.bias.to(dtype))

    def forward(self, input: Tensor) -> Tensor:
        result = product(self._tokens(input), self.weight.T, self.bias)
        return result.view(*input.shape[:-1], -1).to(input.dtype)


class SimulatedExperts(_Simulated):
    """Takes the arguments of a GroupedQuantLinear. Its products are in `dtype`."""

    def __init__(self, layer: QuantizedExperts, dtype: torch.dtype = torch.float32) -> None:
        super().__init__(layer, torch.stack([_core.dequantize(w).to(dtype) for w in layer.weights]))
        self.experts = len(layer.weights)

    def forward(
        self,
        input: Tensor,
        group_sizes: Tensor,
        picks: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> Tensor:
        tokens = self._tokens(input)
        groups = (tokens if picks is None else tokens[picks]).split(group_sizes.tolist())
        results = [product(rows, w.T) for rows, w in zip(groups, self.weight, strict=True)]
        return torch.cat(results).to(out_dtype or input.dtype)


class NarrowLinear(nn.Linear):
    """A linear layer that keeps 16-bit weights, while the activations may be float32."""

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu:
            result = affine(input, self, True)
            return ops.matmul(input, self.weight.T, self.bias) if result is None else result
        return nn.functional.linear(input, self.weight.to(input.dtype), self.bias)


class NarrowEmbedding(nn.Embedding):
    """An embedding that keeps a 16-bit table. The empty buffer `like` has the activations' type."""

    like: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).to(self.like.dtype)
