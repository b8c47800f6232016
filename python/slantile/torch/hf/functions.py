"""Replaces single PyTorch functions while a module runs, whatever the module does with them.

This serves code that comes in too many variants to recognise whole: routers, gates and the soft cap
on logits. A replacement returns None for a call that it cannot take.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from transformers import PreTrainedModel

from slantile.torch.dispatch import DTYPES, in_layout_of, operators_for
from slantile.torch.hf.subclass import Forward, names_in
from slantile.torch.layers import product

# Interception costs time at every PyTorch call, so it is kept to code that names one of these.
_WORTH_IT = {"linear", "topk", "sigmoid", "tanh", "silu", "gelu", "layer_norm"}


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    return product(input, weight, bias, transposed=True) if weight.ndim == 2 else None


def _softmax(
    input: Tensor, dim: Any = None, dtype: torch.dtype | None = None, *, _stacklevel: int = 0
) -> Any:
    if not (isinstance(dim, int) and input.ndim and dtype in (None, *DTYPES)):
        return None
    operators = operators_for(input)
    return operators and operators.softmax(input if dtype is None else input.to(dtype), dim)


def _activate(function: str, input: Tensor, inplace: bool = False) -> Any:
    operators = None if inplace else operators_for(input)
    return operators and in_layout_of(input, operators.activate(input, function))


def _gelu(input: Tensor, approximate: str = "none") -> Any:
    function = {"none": "gelu", "tanh": "gelu_tanh"}.get(approximate)
    return function and _activate(function, input)


def _layer_norm(
    input: Tensor, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Any:
    operators = operators_for(input, weight, bias)
    if not (operators and input.ndim and tuple(normalized_shape) == input.shape[-1:]):
        return None
    return operators.layer_norm(input, weight, bias, eps=eps)


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    """Of equal values the lower index comes first. PyTorch's `topk` leaves that open."""
    if not (operators_for(input) and input.ndim):
        return None
    ranked = input.sort(dim=dim, descending=largest, stable=True)
    best = [part.narrow(dim, 0, k).clone(memory_format=torch.contiguous_format) for part in ranked]
    return torch.return_types.topk((best[0], best[1]))


def _sum(count: int, input: Tensor, dim: Any = None, keepdim: bool = False) -> Tensor | None:
    """Adds a last axis of `count` values from first to last, in float32."""
    if not (operators_for(input) and dim in (-1, input.ndim - 1) and input.shape[-1:] == (count,)):
        return None
    total: Tensor = functools.reduce(operator.add, input.float().unbind(-1))
    total = total.to(input.dtype, copy=count == 1)
    return total.unsqueeze(-1) if keepdim else total


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.linear: _linear,
    functional.layer_norm: _layer_norm,
    functional.gelu: _gelu,
    functional.silu: functools.partial(_activate, "silu"),
    **dict.fromkeys((torch.sigmoid, Tensor.sigmoid), functools.partial(_activate, "sigmoid")),
    **dict.fromkeys((torch.tanh, Tensor.tanh), functools.partial(_activate, "tanh")),
    **dict.fromkeys((torch.softmax, Tensor.softmax, functional.softmax), _softmax),
    **dict.fromkeys((torch.topk, Tensor.topk), _topk),
}
_SUMS = (torch.sum, Tensor.sum)
# A call with any other keyword, such as `out`, is left to PyTorch.
_KEYWORDS = {
    "input", "weight", "bias", "eps", "approximate", "inplace", "dim", "dtype", "_stacklevel", "k",
    "largest", "sorted",
}  # fmt: skip


class Interception(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.chosen = 0  # how many values the last `topk` kept

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = None
        if func in _REPLACEMENTS and all(name in _KEYWORDS for name in kwargs):
            result = _REPLACEMENTS[func](*args, **kwargs)
            if result is not None and func in (torch.topk, Tensor.topk):
                self.chosen = result[0].shape[-1]
        # A router normalises the weights that it chose. Other sums may be long, and stay PyTorch's.
        elif self.chosen and func in _SUMS and all(name in ("dim", "keepdim") for name in kwargs):
            result = _sum(self.chosen, *args, **kwargs)
        return func(*args, **kwargs) if result is None else result


def intercepting_forward(stock: Forward) -> Forward:
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with Interception():
            return stock(self, *args, **kwargs)

    return forward


def are_called_by(module: nn.Module) -> bool:
    """Whether interception looks worth its time. A wrong guess cannot make a result wrong."""
    kind = type(module)
    if isinstance(module, nn.Linear) or not kind.__module__.startswith("transformers"):
        return False
    names = set(names_in(kind.forward))
    if isinstance(module, PreTrainedModel):
        caps = (name for name in names if "softcap" in name.replace("_", ""))
        return any(getattr(module.config, name, None) for name in caps)
    for name in list(names):
        names.update(names_in(getattr(kind, name, None)))
    functions = [value for value in vars(module).values() if callable(value)]
    return bool(names & _WORTH_IT) or any(f is known for f in functions for known in _REPLACEMENTS)
