"""The modules of a loaded model, and a quantised layer as files hold it."""

import dataclasses

import torch
from torch import Tensor, nn

from slantile import _core
from slantile._quant import Quantized
from slantile.models import rounding
from slantile.models.algebra import kronecker, product
from slantile.torch import FlatQuantLinear, ops
from slantile.torch.layers import affine


@dataclasses.dataclass(frozen=True)
class QuantizedLayer:
    """A layer as stored. `format`, `clip_ratio` and `dst_max` are those of the activations."""

    weight: Quantized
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

    weights: tuple[Quantized, ...]
    p1: Tensor
    p2: Tensor
    format: str
    clip_ratio: float = 1.0
    dst_max: float = 0.0


@dataclasses.dataclass(frozen=True)
class QuantizedTable:
    """An embedding. A row w of `weight`, seen as a matrix, stands for (p1.T @ w @ p2.T) * scale.

    That undoes what `Transform(scale, p1, p2).of_weights` does. A tied table has the head's
    transform, and its `weight` is the same object as the head's.
    """

    weight: Quantized
    p1: Tensor
    p2: Tensor
    scale: Tensor


class SimulatedLinear(nn.Module):
    """A layer with fake quantisation: torch rounds the tokens, and the product is in float32."""

    weight: Tensor
    bias: Tensor | None
    p1: Tensor
    p2: Tensor

    def __init__(self, layer: QuantizedLayer) -> None:
        super().__init__()
        self.format = layer.format
        self.clip = layer.clip_ratio
        if layer.format == "mxfp4":
            # dst_max 0 is the MX specification's rule, which scales the peak to just under 8.
            self.clip = 6 / (layer.dst_max or 8 - 2.0**-20)
        self.register_buffer("weight", _core.dequantize(layer.weight))
        for name in ("bias", "p1", "p2"):
            tensor = getattr(layer, name)
            self.register_buffer(name, None if tensor is None else tensor.float())

    def forward(self, input: Tensor) -> Tensor:
        rows = kronecker(input.flatten(0, -2).float(), self.p1, self.p2)
        result = product(rounding.simulate(rows, self.format, self.clip), self.weight.T, self.bias)
        return result.view(*input.shape[:-1], -1).to(input.dtype)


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
