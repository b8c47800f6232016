"""The operators as `torch.ops.slantile.*`, for autograd, `torch.compile` and `torch.export`.

Each has three parts: the call, the shape and type of its result, and its gradients. The gradients
are made of the same operators, so their bits do not depend on the thread count either.
"""

from typing import Any

import torch
from torch import Tensor

from slantile import _core
from slantile.torch.registry import operator

_Gradients = tuple[Tensor | None, ...]


def _left_for(left: Tensor, right: Tensor) -> Tensor:
    """`left` in a type that multiplies with `right`: a gradient has the result's type."""
    return left if left.dtype == right.dtype else left.float()


def _summed_to(operand: Tensor, left: Tensor, right: Tensor, alpha: float) -> Tensor:
    """alpha * left @ right, summed in f32 over the axes that `operand` was broadcast along."""
    left = _left_for(left, right)
    if torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]) == operand.shape[:-2]:
        same_shape: Tensor = matmul(left, right, None, alpha, operand.dtype)
        return same_shape
    product: Tensor = matmul(left, right, None, alpha, torch.float32)
    return product.sum_to_size(operand.shape).to(operand.dtype)


@operator
def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """alpha * (a @ b) + bias."""
    result: Tensor = _core.matmul(a, b, bias=bias, alpha=alpha, out_dtype=out_dtype)
    return result


@matmul.register_fake
def _(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    alpha: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    rows = a.shape[-2:-1]
    cols = b.shape[-1:] if b.ndim > 1 else ()
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return a.new_empty((*batch, *rows, *cols), dtype=out_dtype)


def _save_matmul(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, bias, ctx.alpha, _ = inputs
    ctx.bias_dtype = None if bias is None else bias.dtype
    ctx.save_for_backward(a, b)


def _matmul_backward(ctx: Any, grad: Tensor) -> _Gradients:
    a, b = ctx.saved_tensors
    a_shape, b_shape = a.shape, b.shape
    if b.ndim == 1:
        b, grad = b.unsqueeze(-1), grad.unsqueeze(-1)
    if a.ndim == 1:
        a, grad = a.unsqueeze(-2), grad.unsqueeze(-2)
    if b.ndim == 2:  # The gradient of b is then one product, with no [K, N] sum for each entry.
        a, grad = a.flatten(0, -2), grad.flatten(0, -2)

    grad_a = grad_b = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_a = _summed_to(a, grad, b.mT, ctx.alpha).reshape(a_shape)
    if ctx.needs_input_grad[1] and b.stride(-1) == 1:
        grad_b = _summed_to(b, a.mT, grad, ctx.alpha).reshape(b_shape)
    elif ctx.needs_input_grad[1]:  # A gradient in b's layout spares autograd a transposing copy.
        grad_b = _summed_to(b.mT, grad.mT, a, ctx.alpha).mT.reshape(b_shape)
    if ctx.bias_dtype is not None and ctx.needs_input_grad[2]:
        rows = grad.flatten(0, -2)
        grad_bias = matmul(rows.new_ones(rows.shape[0]), rows, None, 1.0, ctx.bias_dtype)
    return grad_a, grad_b, grad_bias, None, None


matmul.register_autograd(_matmul_backward, setup_context=_save_matmul)


@operator
def dot(x: Tensor, y: Tensor) -> Tensor:
    """The sum of x * y, as a float32 tensor with no dimensions."""
    result = _core.dot(x, y)
    return result if isinstance(result, Tensor) else x.new_full((), result, dtype=torch.float32)


@dot.register_fake
def _(x: Tensor, y: Tensor) -> Tensor:
    return x.new_empty((), dtype=torch.float32)


def _save_dot(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs)


def _dot_backward(ctx: Any, grad: Tensor) -> _Gradients:
    x, y = ctx.saved_tensors
    return (grad * y.float()).to(x.dtype), (grad * x.float()).to(y.dtype)


dot.register_autograd(_dot_backward, setup_context=_save_dot)


@operator
def masked_bmm(
    a: Tensor,
    b: Tensor,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
    n_lengths: Tensor | None = None,
    k_lengths: Tensor | None = None,
    alpha: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """alpha * (a[i] @ b[i]) on the valid part of each entry, and zero elsewhere."""
    result: Tensor = _core.masked_bmm(
        a,
        b,
        mask=mask,
        lengths=lengths,
        n_lengths=n_lengths,
        k_lengths=k_lengths,
        alpha=alpha,
        out_dtype=out_dtype,
    )
    return result


@masked_bmm.register_fake
def _(
    a: Tensor,
    b: Tensor,
    mask: Tensor | None = None,
    lengths: Tensor | None = None,
    n_lengths: Tensor | None = None,
    k_lengths: Tensor | None = None,
    alpha: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return a.new_empty((*a.shape[:-1], b.shape[-1]), dtype=out_dtype)


def _save_masked_bmm(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.alpha, _ = inputs
    ctx.save_for_backward(*tensors)


def _below(lengths: Tensor, size: int) -> Tensor:
    return torch.arange(size, device=lengths.device) < lengths.long().unsqueeze(-1)


def _zero_invalid(x: Tensor, rows: Tensor | None, col_lengths: Tensor | None) -> Tensor:
    """Zeroes the padding by selection, since it may hold NaN, which a product would keep."""
    if rows is not None:
        x = torch.where(rows.unsqueeze(-1), x, 0)
    if col_lengths is not None:
        x = torch.where(_below(col_lengths, x.shape[-1]).unsqueeze(-2), x, 0)
    return x


def _masked_bmm_backward(ctx: Any, grad: Tensor) -> _Gradients:
    a, b, mask, lengths, n_lengths, k_lengths = ctx.saved_tensors
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = masked_bmm(
            _left_for(grad, b), b.mT, mask, lengths, k_lengths, n_lengths, ctx.alpha, a.dtype
        )
    if ctx.needs_input_grad[1]:
        # This product sums over the rows. The operator can shorten that axis but cannot mask it.
        rows = None if mask is None else mask != 0
        if b.ndim == 2:
            rows = rows if lengths is None else _below(lengths, a.shape[1])
            a = _zero_invalid(a, rows, k_lengths).flatten(0, 1)
            grad = _zero_invalid(grad, rows, n_lengths).flatten(0, 1)
            grad_b = _summed_to(b, a.mT, grad, ctx.alpha)
        else:
            a, grad = _zero_invalid(a, rows, None), _zero_invalid(grad, rows, None)
            grad_b = masked_bmm(
                _left_for(a, grad).mT, grad, None, k_lengths, n_lengths, lengths, ctx.alpha, b.dtype
            )
    return grad_a, grad_b, None, None, None, None, None, None


masked_bmm.register_autograd(_masked_bmm_backward, setup_context=_save_masked_bmm)


@operator
def grouped_matmul(
    a: Tensor, b: Tensor, group_sizes: Tensor, out_dtype: torch.dtype | None = None
) -> Tensor:
    """The next group_sizes[g] rows of `a` times b[g], and zero in the rows past the last group."""
    result: Tensor = _core.grouped_matmul(a, b, group_sizes, out_dtype=out_dtype)
    return result


@grouped_matmul.register_fake
def _(a: Tensor, b: Tensor, group_sizes: Tensor, out_dtype: torch.dtype | None = None) -> Tensor:
    return a.new_empty((a.shape[0], b.shape[-1]), dtype=out_dtype)


@operator
def _grouped_weight_grad(
    a: Tensor, grad: Tensor, group_sizes: Tensor, out_dtype: torch.dtype
) -> Tensor:
    """a[group].T @ grad[group]. It is an operator because traced code cannot read the sizes."""
    sizes = group_sizes.tolist()
    result = a.new_empty((len(sizes), a.shape[1], grad.shape[1]), dtype=out_dtype)
    if sizes:
        used = sum(sizes)
        groups = torch.split(a[:used].T, sizes, dim=1)
        _core.masked_bmm(groups, torch.split(grad[:used], sizes), out=result)
    return result


@_grouped_weight_grad.register_fake
def _(a: Tensor, grad: Tensor, group_sizes: Tensor, out_dtype: torch.dtype) -> Tensor:
    return a.new_empty((group_sizes.shape[0], a.shape[1], grad.shape[1]), dtype=out_dtype)


def _save_grouped_matmul(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[:3])


def _grouped_matmul_backward(ctx: Any, grad: Tensor) -> _Gradients:
    a, b, group_sizes = ctx.saved_tensors
    grad_a = grad_b = None
    if ctx.needs_input_grad[0]:
        grad_a = grouped_matmul(_left_for(grad, b), b.mT, group_sizes, a.dtype)
    if ctx.needs_input_grad[1]:
        grad_b = _grouped_weight_grad(_left_for(a, grad), grad, group_sizes, b.dtype)
    return grad_a, grad_b, None, None


grouped_matmul.register_autograd(_grouped_matmul_backward, setup_context=_save_grouped_matmul)
