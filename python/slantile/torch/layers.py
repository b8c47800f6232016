"""Linear layers that multiply with slantile.

A layer is converted by changing its class. It reads its own `weight` in place at every call, so
there is no second copy to go stale, and whatever handles parameters is unaffected.
"""

import sys
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from slantile import _core
from slantile.torch import ops

_Model = TypeVar("_Model", bound=nn.Module)

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PLAIN_TYPES = (Tensor, Parameter)
_HAS_CUDA = _core.has_cuda
_USES_CUDA = "_slantile_cuda"  # The attribute in which a layer keeps `accelerate`'s `cuda`.

_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_autocasting = torch._C._is_any_autocast_enabled
_is_tracing = torch._C._is_tracing


def _runs_on(tensor: Tensor, layer: nn.Module) -> bool:
    """Whether the tensor is on the CPU, or on a GPU that `accelerate` was asked to use."""
    return tensor.is_cpu or (_HAS_CUDA and tensor.is_cuda and getattr(layer, _USES_CUDA, False))


def _is_supported(tensor: Tensor, compiling: bool) -> bool:
    # Subclasses (quantised, sharded, fx proxies) mean something other than their memory.
    kind = type(tensor)
    return (
        (kind in _PLAIN_TYPES or (compiling and kind is torch._subclasses.FakeTensor))
        and tensor.dtype in _DTYPES
        and tensor.layout is torch.strided
        and not tensor.is_nested
    )


def is_observed() -> bool:
    """Whether a dispatch mode, forward-mode AD or a tracer needs to see torch's own operators."""
    return _count_dispatch_modes() > 0 or forward_ad._current_level >= 0 or _is_tracing()


def _affine_in_general(x: Tensor, layer: Any, transposed: bool) -> Tensor | None:
    weight, bias = layer.weight, layer.bias
    tensors = (x, weight) if bias is None else (x, weight, bias)
    compiling = torch.compiler.is_compiling()
    if not all(_is_supported(tensor, compiling) and _runs_on(tensor, layer) for tensor in tensors):
        return None
    if torch._C._are_functorch_transforms_active() or (not compiling and is_observed()):
        return None

    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight = x.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    elif x.dtype is not weight.dtype:
        return None

    result: Tensor
    if compiling or (is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)):
        result = ops.matmul(x, weight.T if transposed else weight, bias)
    else:
        result = _core.linear(x, weight, bias, transposed)
    return result


def affine(x: Tensor, layer: nn.Module, transposed: bool) -> Tensor | None:
    """x @ weight + bias, or x @ weight.T + bias; None for a call that is better left to torch."""
    # Decoding makes hundreds of calls a token, each after the weights have evicted Python's data
    # from the CPU's caches. So this path for plain inference makes few checks of its own, and
    # relies on the extension's TypeError for tensors that slantile cannot read.
    if not (is_dynamo_compiling() or is_grad_enabled() or _is_autocasting() or is_observed()):
        parameters = layer._parameters
        weight, bias = parameters.get("weight"), parameters.get("bias", NotImplemented)
        if (
            type(x) is Tensor
            and type(weight) is Parameter
            and (bias is None or type(bias) is Parameter)
            and _runs_on(x, layer)
        ):
            try:
                result: Tensor = _core.linear(x, weight, bias, transposed)
            except TypeError:
                return None
            return result
    return _affine_in_general(x, layer, transposed)


class Linear(nn.Linear):
    """`nn.Linear` through `slantile.matmul`."""

    def forward(self, input: Tensor) -> Tensor:
        result = affine(input, self, True)
        return super().forward(input) if result is None else result


def accelerate(model: _Model, *, cuda: bool = False) -> _Model:
    """Route the model's `nn.Linear` and `Conv1D` layers through slantile, in place.

    Subclasses of those layers are left alone, since they may compute something else. A converted
    layer hands to torch any call that slantile cannot run, such as one in float64. Calls on a GPU
    go to torch too, unless `cuda` is true.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is of type {type(model).__name__}; expected a torch.nn.Module")
    if cuda and not _HAS_CUDA:
        raise ValueError("cuda is true, but this slantile was built without CUDA")
    replacements: dict[type[nn.Module], type[nn.Module]] = {nn.Linear: Linear}
    if "transformers.pytorch_utils" in sys.modules:
        from slantile.torch import conv1d

        replacements[conv1d.StockConv1D] = conv1d.Conv1D
    for module in model.modules():
        if type(module) in replacements:
            module.__class__ = replacements[type(module)]
        if type(module) in replacements.values():
            setattr(module, _USES_CUDA, cuda)
    return model
