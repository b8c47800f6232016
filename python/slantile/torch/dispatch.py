"""Decides whether a call goes straight to the extension, to `torch.ops.slantile` or to PyTorch."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.nn import Parameter
from torch.utils._python_dispatch import TorchDispatchMode

from slantile import _core

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_PLAIN_TYPES = (Tensor, Parameter)
_TRACED_TYPES = (*_PLAIN_TYPES, torch._subclasses.FakeTensor)

_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_functorch_active = torch._C._are_functorch_transforms_active
_is_tracing = torch._C._is_tracing


class OperatorMode(TorchDispatchMode):
    """A dispatch mode that wants to see slantile's operators. All others get PyTorch's."""


def is_observed() -> bool:
    """Whether a dispatch mode, forward-mode AD or a tracer is watching the operators."""
    return _count_dispatch_modes() > 0 or forward_ad._current_level >= 0 or _is_tracing()


def _observers_know_slantile() -> bool:
    modes = map(torch._C._get_dispatch_stack_at, range(_count_dispatch_modes()))
    return (
        forward_ad._current_level < 0
        and not _is_tracing()
        and all(isinstance(mode, OperatorMode) for mode in modes)
    )


def operators_for(*tensors: Tensor | None, cuda: bool = False) -> Any:
    """The namespace whose operators can take `tensors`, or None if the call is PyTorch's.

    That is the extension itself where nothing records the call, and otherwise `torch.ops.slantile`.
    Both have the same names and keywords, and give the same bits.
    """
    # torch.export traces either with Dynamo or under a dispatch mode.
    recorded = is_dynamo_compiling() or is_observed()
    compiling = recorded and is_compiling()
    if _is_functorch_active() or (recorded and not compiling and not _observers_know_slantile()):
        return None
    # Subclasses (quantised, sharded, fx proxies) mean something other than their memory.
    types = _TRACED_TYPES if compiling else _PLAIN_TYPES
    for tensor in tensors:
        if tensor is None:
            continue
        if not (
            type(tensor) in types
            and tensor.dtype in DTYPES
            and tensor.layout is torch.strided
            and not tensor.is_nested
            and (tensor.is_cpu or (cuda and tensor.is_cuda))
        ):
            return None
        recorded = recorded or (is_grad_enabled() and tensor.requires_grad)
    return torch.ops.slantile if recorded else _core


def in_layout_of(x: Tensor, result: Tensor) -> Tensor:
    """PyTorch's elementwise results keep their input's layout, which a later `view` may need."""
    if x.is_contiguous():
        return result
    like = torch.empty_like(x, dtype=result.dtype)
    return result if like.is_contiguous() else like.copy_(result)


def autocast(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The operands of a product on the CPU, in the type that autocast gives them if it is on."""
    if not torch.is_autocast_enabled("cpu"):
        return tensors
    dtype = torch.get_autocast_dtype("cpu")
    return tuple(tensor.to(dtype) for tensor in tensors)
