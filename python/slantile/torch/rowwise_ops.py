"""Norms, softmax, activations and RoPE as `torch.ops.slantile.*`.

The gradients are PyTorch's own float32 arithmetic, so their bits may vary. Autograd casts each to
the type of its input.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slantile import _core
from slantile.torch.registry import operator

_Gradients = tuple[Tensor | None, ...]


def _result_like(x: Tensor, out_dtype: torch.dtype | None) -> Tensor:
    return x.new_empty(x.shape, dtype=out_dtype)


@operator
def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """x / sqrt(mean(x * x) + eps) * (weight + weight_offset), along the last axis."""
    result: Tensor = _core.rms_norm(
        x, weight, eps=eps, weight_offset=weight_offset, out_dtype=out_dtype
    )
    return result


@rms_norm.register_fake
def _(
    x: Tensor,
    weight: Tensor | None = None,
    eps: float = 1e-6,
    weight_offset: float = 0.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return _result_like(x, out_dtype)


def _save_rms_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, ctx.eps, ctx.weight_offset, _ = inputs
    ctx.save_for_backward(x, weight)


def _rms_gradients(
    x: Tensor, weight: Tensor | None, eps: float, grad: Tensor
) -> tuple[Tensor, Tensor | None]:
    """The gradients of x / sqrt(mean(x * x) + eps) * weight, for x and for the weight."""
    scale = torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)
    unit = x * scale
    grad_weight = None if weight is None else (grad * unit).sum_to_size(weight.shape)
    grad = grad if weight is None else grad * weight
    return (grad - unit * (grad * unit).mean(-1, keepdim=True)) * scale, grad_weight


def _rms_norm_backward(ctx: Any, grad: Tensor) -> _Gradients:
    x, weight = ctx.saved_tensors
    weight = None if weight is None else weight.float() + ctx.weight_offset
    return *_rms_gradients(x.float(), weight, ctx.eps, grad.float()), None, None, None


rms_norm.register_autograd(_rms_norm_backward, setup_context=_save_rms_norm)


@operator
def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """(x - mean(x)) / sqrt(var(x) + eps) * weight + bias, along the last axis."""
    result: Tensor = _core.layer_norm(x, weight, bias, eps=eps, out_dtype=out_dtype)
    return result


@layer_norm.register_fake
def _(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return _result_like(x, out_dtype)


def _save_layer_norm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, weight, bias, ctx.eps, _ = inputs
    ctx.has_bias = bias is not None
    ctx.save_for_backward(x, weight)


def _centred(x: Tensor) -> Tensor:
    return x - x.mean(-1, keepdim=True)


def _layer_norm_backward(ctx: Any, grad: Tensor) -> _Gradients:
    x, weight = ctx.saved_tensors
    grad = grad.float()
    grad_x, grad_weight = _rms_gradients(_centred(x.float()), weight, ctx.eps, grad)
    grad_bias = grad.sum_to_size(x.shape[-1:]) if ctx.has_bias else None
    return _centred(grad_x), grad_weight, grad_bias, None, None


layer_norm.register_autograd(_layer_norm_backward, setup_context=_save_layer_norm)


@operator
def softmax(x: Tensor, axis: int = -1, out_dtype: torch.dtype | None = None) -> Tensor:
    """exp(x) / sum(exp(x)) along an axis."""
    result: Tensor = _core.softmax(x, axis, out_dtype=out_dtype)
    return result


@operator
def log_softmax(x: Tensor, axis: int = -1, out_dtype: torch.dtype | None = None) -> Tensor:
    """x - log(sum(exp(x))) along an axis."""
    result: Tensor = _core.log_softmax(x, axis, out_dtype=out_dtype)
    return result


def _fake_softmax(x: Tensor, axis: int = -1, out_dtype: torch.dtype | None = None) -> Tensor:
    return _result_like(x, out_dtype)


def _save_softmax(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.axis = inputs[1]
    ctx.save_for_backward(output)


def _softmax_backward(ctx: Any, grad: Tensor) -> _Gradients:
    result, grad = ctx.saved_tensors[0].float(), grad.float()
    return result * (grad - (grad * result).sum(ctx.axis, keepdim=True)), None, None


def _log_softmax_backward(ctx: Any, grad: Tensor) -> _Gradients:
    result, grad = ctx.saved_tensors[0].float(), grad.float()
    return grad - result.exp() * grad.sum(ctx.axis, keepdim=True), None, None


softmax.register_fake(_fake_softmax)
softmax.register_autograd(_softmax_backward, setup_context=_save_softmax)
log_softmax.register_fake(_fake_softmax)
log_softmax.register_autograd(_log_softmax_backward, setup_context=_save_softmax)


@operator
def activate(
    x: Tensor, function: str, up: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    """function(x) * up for each element."""
    result: Tensor = _core.activate(x, function, up=up, out_dtype=out_dtype)
    return result


@activate.register_fake
def _(
    x: Tensor, function: str, up: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> Tensor:
    return _result_like(x, out_dtype)


def _silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    """aten's silu_backward cannot be differentiated again."""
    gate = x.sigmoid()
    return grad * gate * (1 + x * (1 - gate))


# Each maps the gradient of function(x), and x, to the gradient of x.
_ACTIVATION_BACKWARD: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "none": lambda grad, x: grad,
    "silu": _silu_backward,
    "gelu": torch.ops.aten.gelu_backward,
    "gelu_tanh": lambda grad, x: torch.ops.aten.gelu_backward(grad, x, approximate="tanh"),
    "quick_gelu": lambda grad, x: _silu_backward(grad, 1.702 * x),
    "relu": lambda grad, x: torch.ops.aten.threshold_backward(grad, x, 0),
    "sigmoid": lambda grad, x: torch.ops.aten.sigmoid_backward(grad, x.sigmoid()),
    "tanh": lambda grad, x: torch.ops.aten.tanh_backward(grad, x.tanh()),
}


def _save_activate(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, ctx.function, up, _ = inputs
    ctx.save_for_backward(x, up)


def _activate_backward(ctx: Any, grad: Tensor) -> _Gradients:
    x, up = ctx.saved_tensors
    grad_up = None if up is None else activate(x, ctx.function, grad, up.dtype)
    grad = grad.float() if up is None else grad.float() * up
    return _ACTIVATION_BACKWARD[ctx.function](grad, x.float()), None, grad_up, None


activate.register_autograd(_activate_backward, setup_context=_save_activate)


@operator
def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """Rotates the first P pairs in each row of x [B, H, T, D], by tables [T, P] or [B, T, P]."""
    result: Tensor = _core.rope(x, cos, sin, interleaved=interleaved, out_dtype=out_dtype)
    return result


@rope.register_fake
def _(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return _result_like(x, out_dtype)


def _save_rope(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, cos, sin, ctx.interleaved, _ = inputs
    ctx.x_dtype = x.dtype
    ctx.save_for_backward(x if cos.requires_grad or sin.requires_grad else None, cos, sin)


def _pairs(x: Tensor, count: int, interleaved: bool) -> tuple[Tensor, Tensor]:
    x = x[..., : 2 * count].float()
    return (x[..., ::2], x[..., 1::2]) if interleaved else (x[..., :count], x[..., count:])


def _summed_to_table(grad: Tensor, table: Tensor) -> Tensor:
    shape = (*table.shape[:-2], *[1] * (grad.ndim - table.ndim), *table.shape[-2:])
    return grad.sum_to_size(shape).reshape(table.shape)


def _rope_backward(ctx: Any, grad: Tensor) -> _Gradients:
    x, cos, sin = ctx.saved_tensors
    grad_cos = grad_sin = None
    if x is not None:
        a, b = _pairs(x, cos.shape[-1], ctx.interleaved)
        grad_a, grad_b = _pairs(grad, cos.shape[-1], ctx.interleaved)
        grad_cos = _summed_to_table(grad_a * a + grad_b * b, cos)
        grad_sin = _summed_to_table(grad_b * a - grad_a * b, sin)
    return rope(grad, cos, -sin, ctx.interleaved, ctx.x_dtype), grad_cos, grad_sin, None, None


rope.register_autograd(_rope_backward, setup_context=_save_rope)


@operator
def rope_table(
    positions: Tensor,
    frequencies: Tensor,
    scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The tables (cos, sin) of positions[..., None] * frequencies, times `scale`."""
    return _core.rope_table(positions, frequencies, scale, out_dtype=out_dtype)


@rope_table.register_fake
def _(
    positions: Tensor,
    frequencies: Tensor,
    scale: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    shape = (*positions.shape, frequencies.shape[0])
    cos = positions.new_empty(shape, dtype=out_dtype or torch.float32)
    return cos, torch.empty_like(cos)


def _save_rope_table(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:2], *output)


def _rope_table_backward(ctx: Any, grad_cos: Tensor, grad_sin: Tensor) -> _Gradients:
    positions, frequencies, cos, sin = ctx.saved_tensors
    grad_angle = grad_sin.float() * cos - grad_cos.float() * sin
    grad_positions = grad_frequencies = None
    if positions.requires_grad:
        grad_positions = (grad_angle * frequencies).sum(-1)
    if frequencies.requires_grad:
        grad_frequencies = (grad_angle * positions.unsqueeze(-1)).sum_to_size(frequencies.shape)
    return grad_positions, grad_frequencies, None, None


rope_table.register_autograd(_rope_table_backward, setup_context=_save_rope_table)
