"""The quantised formats in torch: fake quantisation for training, and weights as codes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from slantile._quant import Quantized

MX_BLOCK = 32
_EXPONENT_BITS = 0x7F800000
_SMALLEST_NORMAL = 2.0**-126
_MX_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# The least and the greatest value of a code, for each format.
RANGES = {f"int{bits}": (-(2.0 ** (bits - 1)), 2.0 ** (bits - 1) - 1) for bits in (4, 5, 6, 8)}
RANGES["mxfp4"] = (-6.0, 6.0)
# The clipping that suits normally distributed values: the share of the largest magnitude to keep.
NORMAL_CLIPS = {"int4": 0.75, "int5": 0.88, "int6": 0.97, "int8": 0.995, "mxfp4": 0.84}


def token_options(format: str, clip: float) -> dict[str, Any]:
    """The arguments of `flat_quant` that clip tokens so, with the values that float32 holds."""
    if format == "mxfp4":
        return {"dst_max": float(torch.tensor(min(6 / clip, 12.0)))}
    return {"clip_ratio": float(torch.tensor(clip))}


def _power_of_two_below(x: Tensor) -> Tensor:
    return x.view(torch.int32).bitwise_and(_EXPONENT_BITS).view(torch.float32)


def nearest(z: Tensor, format: str) -> Tensor:
    """The value of the code nearest to each of `z`, ties to the even code."""
    clamped = z.clamp(*RANGES[format])
    if format != "mxfp4":
        return clamped.round_()
    spacing = _power_of_two_below(clamped).clamp_(min=1.0).mul_(0.5)
    return clamped.div_(spacing).round_().mul_(spacing)


def groups(x: Tensor, format: str) -> Tensor:
    """Rows [T, H] as [T, groups, values that share a scale], padded with zeros."""
    if format != "mxfp4":
        return x.unsqueeze(1)
    if spare := -x.shape[1] % MX_BLOCK:
        x = functional.pad(x, (0, spare))
    return torch.unflatten(x, 1, (-1, MX_BLOCK))


def scale_for(peak: Tensor, format: str, clip: Tensor | float) -> Tensor:
    """The scale of a group whose largest magnitude is `peak`. With MXFP4, clip is 6 / dst_max."""
    scale = (peak * clip / RANGES[format][1]).clamp(min=_SMALLEST_NORMAL)
    if format != "mxfp4":
        return scale
    wanted = scale.detach()
    below = _power_of_two_below(wanted)
    power = torch.where(below < wanted, 2 * below, below)
    # The value is the power of two, and the gradient is that of the unrounded scale.
    return power + (scale - wanted) * (power / wanted)


class _Round(torch.autograd.Function):
    """Rounds x to multiples of `scale`. Gradients pass straight through, unless x is clipped."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, format: str) -> Tensor:
        z = x / scale
        codes = nearest(z, format)
        ctx.format = format
        ctx.save_for_backward(z, codes)
        return codes * scale

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        z, codes = ctx.saved_tensors
        least, greatest = RANGES[ctx.format]
        passed: Tensor = torch.ops.aten.hardtanh_backward(grad, z, least - 0.5, greatest + 0.5)
        to_scale = (grad * codes).addcmul_(passed, z, value=-1.0).sum(-1, keepdim=True)
        return passed, to_scale, None


def simulate(x: Tensor, format: str, clip: Tensor | float) -> Tensor:
    """Float32 rows as they are after quantising and dequantising."""
    grouped = groups(x, format)
    peak = grouped.gather(-1, grouped.detach().abs().max(-1, keepdim=True).indices).abs()
    rounded: Tensor = _Round.apply(grouped, scale_for(peak, format, clip), format)
    rows = rounded.flatten(1)
    return rows if rows.shape == x.shape else rows[:, : x.shape[1]]


def per_value(scales: Tensor, format: str, cols: int) -> Tensor:
    """Scales [T, groups] as [T, cols]."""
    if format == "mxfp4":
        return scales.repeat_interleave(MX_BLOCK, 1)[:, :cols]
    return scales.expand(-1, cols)


def pack_nibbles(codes: Tensor) -> Tensor:
    """Two codes to a byte, the even one low."""
    nibbles = functional.pad((codes & 15).to(torch.uint8), (0, codes.shape[1] % 2))
    return nibbles[:, 0::2] | (nibbles[:, 1::2] << 4)


def encode(values: Tensor, scales: Tensor, format: str) -> Quantized:
    """The weights whose codes have `values`, which lie on the grid, and `scales` [O, groups]."""
    if format != "mxfp4":
        return Quantized.from_integers(values.to(torch.int8), scales[:, 0].clone(), format)
    shape = (values.shape[0], values.shape[1])
    magnitudes = values.new_tensor(_MX_MAGNITUDES)
    codes = torch.bucketize(values.abs().contiguous(), magnitudes, out_int32=True)
    exponents = (scales.contiguous().view(torch.int32) >> 23).to(torch.uint8)
    return Quantized(pack_nibbles(codes + 8 * (values < 0)), exponents, format, shape)
