"""Linear layers that multiply with slantile.

A layer is converted by changing its class. It reads its own `weight` in place at every call, so
there is no second copy to go stale, and whatever handles parameters is unaffected.
"""

import sys
import types
from typing import Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_dynamo_compiling
from torch.nn import Parameter

from slantile import _core
from slantile.torch import ops
from slantile.torch.dispatch import is_observed, operators_for

_Model = TypeVar("_Model", bound=nn.Module)

OLDEST_TRANSFORMERS = (5, 24)
_HAS_CUDA = _core.has_cuda
_USES_CUDA = "_slantile_cuda"  # The attribute in which a layer keeps `accelerate`'s `cuda`.

_is_autocasting = torch._C._is_any_autocast_enabled


def _uses_cuda(layer: nn.Module) -> bool:
    return bool(_HAS_CUDA and getattr(layer, _USES_CUDA, False))


def product(
    x: Tensor, weight: Tensor, bias: Tensor | None, transposed: bool, cuda: bool = False
) -> Tensor | None:
    """The general form of `affine`, which also serves autograd, autocast and torch.compile."""
    operators = operators_for(x, weight, bias, cuda=cuda)
    if operators is None:
        return None
    if torch.is_autocast_enabled(x.device.type):
        dtype = torch.get_autocast_dtype(x.device.type)
        x, weight = x.to(dtype), weight.to(dtype)
        bias = None if bias is None else bias.to(dtype)
    elif x.dtype is not weight.dtype:
        return None

    result: Tensor
    if operators is _core:
        result = _core.linear(x, weight, bias, transposed)
    else:
        result = ops.matmul(x, weight.T if transposed else weight, bias)
    return result


def affine(x: Tensor, layer: Any, transposed: bool) -> Tensor | None:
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
            and (x.is_cpu or (x.is_cuda and _uses_cuda(layer)))
        ):
            try:
                result: Tensor = _core.linear(x, weight, bias, transposed)
            except TypeError:
                return None
            return result
    return product(x, layer.weight, layer.bias, transposed, _uses_cuda(layer))


class Linear(nn.Linear):
    """`nn.Linear` through `slantile.matmul`."""

    def forward(self, input: Tensor) -> Tensor:
        result = affine(input, self, True)
        return super().forward(input) if result is None else result


def change_class(module: nn.Module, kind: type[nn.Module]) -> None:
    """Also redirects a wrapper that has kept the old `forward`, as hooks for offloading do."""
    old, module.__class__ = type(module).forward, kind
    for name, value in vars(module).items():
        if isinstance(value, types.MethodType) and (value.__self__, value.__func__) == (
            module,
            old,
        ):
            vars(module)[name] = types.MethodType(kind.forward, module)


def has_recent_transformers() -> bool:
    """The extra `torch` does not bring transformers, so a program may have any version of it."""
    major, minor, *_ = sys.modules["transformers"].__version__.split(".")
    return (int(major), int(minor)) >= OLDEST_TRANSFORMERS


def take_over_transformers(model: nn.Module) -> None:
    """Converts everything but the linear layers, if `model` holds a model from transformers."""
    if "transformers.modeling_utils" in sys.modules and has_recent_transformers():
        from slantile.torch import hf

        hf.take_over(model)


def accelerate(model: _Model, *, cuda: bool = False) -> _Model:
    """Run the model on slantile, in place.

    This converts every `nn.Linear` and `Conv1D`, but not their subclasses, which may compute
    something else. In a model from transformers it also takes over the attention, norms,
    activations, rotary embeddings, routers and experts that it recognises; `coverage` tells what
    is left. Any call that slantile cannot run, such as one in float64, goes to torch. So do calls
    on a GPU, except for the linear layers if `cuda` is true.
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
            change_class(module, replacements[type(module)])
        if type(module) in replacements.values():
            setattr(module, _USES_CUDA, cuda)
    take_over_transformers(model)
    return model
