"""Attention as `torch.ops.slantile.attention`.

The backward pass computes the probabilities again, with PyTorch's float32 arithmetic, so the bits
of its gradients may vary.
"""

import math
from typing import Any

import torch
from torch import Tensor

from slantile import _core
from slantile.torch.registry import operator

# The backward pass holds the scores of this many queries at a time.
_QUERIES_PER_STEP = 128


@operator
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    """softmax(scale * q k^T) v over the keys that each query sees."""
    result: Tensor = _core.attention(
        q,
        k,
        v,
        mask=mask,
        causal=causal,
        window=window,
        scale=scale,
        softcap=softcap,
        out_dtype=out_dtype,
    )
    return result


@attention.register_fake
def _(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    out_dtype: torch.dtype | None = None,
) -> Tensor:
    return q.new_empty((*q.shape[:-1], v.shape[-1]), dtype=out_dtype)


def _save_attention(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    q, k, v, mask, ctx.causal, ctx.window, scale, ctx.softcap, _ = inputs
    ctx.scale = q.shape[-1] ** -0.5 if scale is None else scale
    ctx.save_for_backward(q, k, v, mask)


def _gradients(
    ctx: Any, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, visible: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. `visible` is [B, Hq, Tq, Tk]."""
    shape = q.shape
    # The queries of all heads that share a key head become the rows of one matrix.
    grad, q, visible = (x.unflatten(1, (k.shape[1], -1)).flatten(2, 3) for x in (grad, q, visible))
    # Hidden keys may hold NaN, which a product with zero would keep.
    seen = visible.any(-2).unsqueeze(-1)
    k, v = torch.where(seen, k, 0), torch.where(seen, v, 0)

    scores, slope = q @ k.mT * ctx.scale, ctx.scale
    if ctx.softcap is not None:
        capped = torch.tanh(scores / ctx.softcap)
        scores, slope = capped * ctx.softcap, (1 - capped * capped) * ctx.scale
    lowest = torch.finfo(scores.dtype).min
    weights = torch.where(visible, torch.where(visible, scores, lowest).softmax(-1), 0)
    grad_weights = grad @ v.mT
    grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdim=True)) * slope
    return (grad_scores @ k).reshape(shape), grad_scores.mT @ q, weights.mT @ grad


def _attention_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    q, k, v, mask = ctx.saved_tensors
    grad, q, k, v = grad.float(), q.float(), k.float(), v.float()
    queries, keys = q.shape[2], k.shape[2]
    if mask is None:
        mask = q.new_ones((), dtype=torch.bool)
    mask = (mask[:, None, None, :] if mask.ndim == 2 else mask).expand(*q.shape[:-1], keys)

    # A loop over symbolic sizes would make torch.compile specialise on them.
    is_symbolic = not (isinstance(queries, int) and isinstance(keys, int))
    starts = [0] if is_symbolic else range(0, queries, _QUERIES_PER_STEP)
    grad_q, grad_k, grad_v = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
    for start in starts if math.prod(grad.shape) else ():
        stop = queries if is_symbolic else min(start + _QUERIES_PER_STEP, queries)
        first, last = 0, keys
        if ctx.causal and not is_symbolic:
            last = max(keys - queries + stop, 0)
            first = 0 if ctx.window is None else max(keys - queries + start + 1 - ctx.window, 0)
        visible = mask[:, :, start:stop, first:last] != 0
        if ctx.causal:
            diagonal = keys - queries + start - first
            visible = visible.tril(diagonal)
            visible = visible if ctx.window is None else visible.triu(diagonal + 1 - ctx.window)
        rows, columns = (
            (..., slice(start, stop), slice(None)),
            (..., slice(first, last), slice(None)),
        )
        with torch.autocast("cpu", enabled=False):
            parts = _gradients(ctx, grad[rows], q[rows], k[columns], v[columns], visible)
        grad_q[rows] = parts[0]
        grad_k[columns] += parts[1]
        grad_v[columns] += parts[2]
    return grad_q, grad_k, grad_v, None, None, None, None, None, None


attention.register_autograd(_attention_backward, setup_context=_save_attention)
