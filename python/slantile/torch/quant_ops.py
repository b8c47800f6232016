"""The quantised operators as `torch.ops.slantile.*`. They have no gradients.

An operator cannot take a dataclass, so a Quantized is passed as its fields.
"""

import math

import torch
from torch import Tensor

from slantile import _core
from slantile._formats import format_named, weight_format
from slantile._quant import PackedQuantized, Quantized
from slantile.torch.registry import operator


def _empty_fields(like: Tensor, format: str, rows: int, cols: int) -> tuple[Tensor, Tensor]:
    traits = format_named(format)
    return (
        like.new_empty(traits.code_shape(rows, cols), dtype=getattr(torch, traits.code_dtype)),
        like.new_empty(traits.scale_shape(rows, cols), dtype=getattr(torch, traits.scale_dtype)),
    )


@operator
def flat_quant(
    x: Tensor,
    p1: Tensor,
    p2: Tensor | None = None,
    format: str = "int4",
    clip_ratio: float = 1.0,
    dst_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The codes and scales of p1 @ (x[i] @ p2) for each token."""
    q = _core.flat_quant(x, p1, p2, format=format, clip_ratio=clip_ratio, dst_max=dst_max)
    return q.codes, q.scales


@flat_quant.register_fake
def _(
    x: Tensor,
    p1: Tensor,
    p2: Tensor | None = None,
    format: str = "int4",
    clip_ratio: float = 1.0,
    dst_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    fits_p2 = p2 is None or p2.shape[0] == 0 or p2.shape[0] == x.shape[-1]
    token_axes = 2 if x.ndim == 3 and x.shape[1] == p1.shape[0] and fits_p2 else 1
    rows, cols = math.prod(x.shape[:-token_axes]), math.prod(x.shape[-token_axes:])
    return _empty_fields(x, format, rows, cols)


@operator
def quantize(
    x: Tensor, format: str = "int4", clip_ratio: float = 1.0, dst_max: float = 0.0
) -> tuple[Tensor, Tensor]:
    """The codes and scales of the rows of `x`."""
    q = _core.quantize(x, format, clip_ratio=clip_ratio, dst_max=dst_max)
    return q.codes, q.scales


@quantize.register_fake
def _(
    x: Tensor, format: str = "int4", clip_ratio: float = 1.0, dst_max: float = 0.0
) -> tuple[Tensor, Tensor]:
    return _empty_fields(x, format, math.prod(x.shape[:-1]), x.shape[-1])


def _plain(codes: Tensor, scales: Tensor, format: str, cols: int) -> Quantized:
    return Quantized(codes, scales, format, (len(codes), cols))


@operator
def dequantize(codes: Tensor, scales: Tensor, format: str, cols: int) -> Tensor:
    """The float32 values of rows of `cols` codes."""
    result: Tensor = _core.dequantize(_plain(codes, scales, format, cols))
    return result


@dequantize.register_fake
def _(codes: Tensor, scales: Tensor, format: str, cols: int) -> Tensor:
    return codes.new_empty((codes.shape[0], cols), dtype=torch.float32)


@operator
def quant_matmul(
    x_codes: Tensor,
    x_scales: Tensor,
    w_codes: Tensor,
    w_scales: Tensor,
    format: str,
    w_shape: list[int],
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    """x @ w.T + bias. `format` is that of x. `w_codes` has four dimensions if it is packed."""
    rows, cols = w_shape
    kind = PackedQuantized if w_codes.ndim == 4 else Quantized
    weights = kind(w_codes, w_scales, weight_format(format), (rows, cols))
    result: Tensor = _core.quant_matmul(
        _plain(x_codes, x_scales, format, cols), weights, bias=bias, out_dtype=out_dtype
    )
    return result


@quant_matmul.register_fake
def _(
    x_codes: Tensor,
    x_scales: Tensor,
    w_codes: Tensor,
    w_scales: Tensor,
    format: str,
    w_shape: list[int],
    bias: Tensor | None = None,
    out_dtype: torch.dtype = torch.float32,
) -> Tensor:
    return x_codes.new_empty((x_codes.shape[0], w_shape[0]), dtype=out_dtype)
