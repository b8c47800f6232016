"""Linear layers that multiply with slantile.

A layer is converted by changing its class and nothing else. It reads its own `weight` in place at
every call, so there is no second copy to go stale, and whatever handles parameters is unaffected.
"""

import sys
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

from slantile import _core
from slantile.torch import ops

_Model = TypeVar("_Model", bound=nn.Module)

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PLAIN_TYPES = (Tensor, nn.Parameter)


def _is_dense(tensor: Tensor) -> bool:
    return (
        tensor.is_cpu
        and tensor.dtype in _DTYPES
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def _is_intercepted() -> bool:
    """Whether a dispatch mode, forward-mode AD or a tracer needs to see torch's own operators."""
    return (
        torch._C._len_torch_dispatch_stack() > 0
        or forward_ad._current_level >= 0
        or torch._C._get_tracing_state() is not None
    )


def affine(x: Tensor, weight: Tensor, bias: Tensor | None, *, transposed: bool) -> Tensor | None:
    """x @ weight + bias, or x @ weight.T + bias; None for a call that is better left to torch."""
    tensors = (x, weight) if bias is None else (x, weight, bias)
    compiling = torch.compiler.is_compiling()
    needs_grad = False
    for tensor in tensors:
        # Subclasses (quantised, sharded, fx proxies) mean something other than their memory.
        is_plain = type(tensor) in _PLAIN_TYPES or (compiling and _is_fake(tensor))
        if not (is_plain and _is_dense(tensor)):
            return None
        needs_grad = needs_grad or tensor.requires_grad
    if torch._C._are_functorch_transforms_active() or (not compiling and _is_intercepted()):
        return None

    if torch.is_autocast_enabled("cpu"):
        dtype = torch.get_autocast_dtype("cpu")
        x, weight = x.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    elif x.dtype is not weight.dtype:
        return None

    result: Tensor
    if compiling or (needs_grad and torch.is_grad_enabled()):
        result = ops.matmul(x, weight.T if transposed else weight, bias)
    elif transposed:
        result = _core.linear(x, weight, bias)
    else:
        result = _core.matmul(x, weight, bias=bias)
    return result


def _is_fake(tensor: Tensor) -> bool:
    return type(tensor) is torch._subclasses.FakeTensor


class Linear(nn.Linear):
    """`nn.Linear` through `slantile.matmul`."""

    def forward(self, input: Tensor) -> Tensor:
        result = affine(input, self.weight, self.bias, transposed=True)
        return super().forward(input) if result is None else result


def accelerate(model: _Model) -> _Model:
    """Route the model's `nn.Linear` and `Conv1D` layers through slantile, in place.

    Subclasses of those layers are left alone, since they may compute something else. A converted
    layer hands to torch any call that slantile cannot run, such as one in float64 or on a GPU.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    replacements: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: Linear}
    if "transformers.pytorch_utils" in sys.modules:
        from slantile.torch import conv1d

        replacements[conv1d.StockConv1D] = conv1d.Conv1D
    for module in model.modules():
        if type(module) in replacements:
            module.__class__ = replacements[type(module)]
    return model
