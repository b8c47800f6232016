"""Registers a function as an operator in `torch.ops.slantile`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._library.autograd import make_autograd_impl
from torch._library.custom_ops import CustomOpDef
from torch.autograd import forward_ad

_DEVICES = {"cpu": "AutogradCPU", "cuda": "AutogradCUDA"}
_library = torch.library.Library("slantile", "FRAGMENT")


def _has_tangent(value: object) -> bool:
    return isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None


def operator(function: Callable[..., Any]) -> CustomOpDef:
    """Like `torch.library.custom_op`, but forward-mode derivatives raise instead of being zero."""
    name = function.__name__
    op: CustomOpDef = torch.library.custom_op(
        f"slantile::{name}", function, mutates_args=(), device_types=tuple(_DEVICES)
    )
    reverse_mode = make_autograd_impl(op._opoverload, op)

    # The check belongs in the autograd kernel: torch.func strips tangents before `function` runs.
    def autograd_kernel(keyset: Any, *args: Any) -> Any:
        if forward_ad._current_level >= 0 and any(map(_has_tangent, args)):
            raise NotImplementedError(f"torch.ops.slantile.{name} has no forward-mode derivative")
        return reverse_mode(keyset, *args)

    for key in _DEVICES.values():
        _library.impl(name, autograd_kernel, key, with_keyset=True)
    return op
