"""Experts that are held in 3-D parameters, through transformers' experts interface.

As with attention, our implementations are named after the stock one that they fall back to.
"""

import contextlib
import dataclasses
import functools
import inspect
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from slantile.torch.dispatch import autocast, operators_for
from slantile.torch.hf.functions import Interception
from slantile.torch.routing import add_choices, sort_choices

_STOCK_NAMES = ("auto", "eager", "grouped_mm", "batched_mm")


@dataclasses.dataclass(frozen=True)
class Experts:
    """Marks a module of an accelerated model."""

    first: str  # the name of the first of its two weights


def _project(
    operators: Any, module: Any, name: str, rows: Tensor, sizes: Tensor, dtype: torch.dtype
) -> Any:
    """rows @ weight + bias, with each expert's weight for its rows, rounded once to `dtype`."""
    rows, weight = autocast(rows, getattr(module, name))
    weight = weight if module.is_transposed else weight.mT
    if not module.has_bias:
        return operators.grouped_matmul(rows, weight, sizes[:-1], out_dtype=dtype)
    result = operators.grouped_matmul(rows, weight, sizes[:-1], out_dtype=torch.float32)
    biases = nn.functional.pad(getattr(module, f"{name}_bias"), (0, 0, 0, 1))
    experts = torch.repeat_interleave(sizes, output_size=len(rows))
    return (result + biases[experts]).to(dtype)


def _activate(module: Any, rows: Tensor) -> Any:
    if not getattr(module, "has_gate", True):
        return module.act_fn(rows)
    is_plain = type(module)._apply_gate is moe._default_apply_gate
    with contextlib.nullcontext() if is_plain else Interception():
        return module._apply_gate(rows)


def _mix(known: Experts, module: Any, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor | None:
    """Each token of x [T, D] goes to the experts `chosen` [T, K], whose results have `weights`."""
    operators = operators_for(x, weights, *module.parameters())
    is_special = getattr(module, "_is_expert_parallel", False) or getattr(
        module, "has_post_expert_norm", False
    )
    if not operators or is_special or x.ndim != 2 or not chosen.numel():
        return None
    # One more group holds the choices of no expert, for which `grouped_matmul` gives zeros.
    order, sizes = sort_choices(chosen, len(module.down_proj) + 1)
    (rows,) = autocast(x.index_select(0, order // chosen.shape[1]))
    rows = _activate(module, _project(operators, module, known.first, rows, sizes, rows.dtype))
    rows = _project(operators, module, "down_proj", rows, sizes, torch.float32)
    return add_choices(rows, order, weights).to(x.dtype)


def _forward(
    stock_name: str, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Any:
    arguments = (module, hidden_states, top_k_index, top_k_weights)
    known = getattr(module, "_slantile_experts", None)
    result = None if known is None else _mix(known, *arguments)
    if result is not None:
        return result
    return moe.ALL_EXPERTS_FUNCTIONS.get(stock_name, type(module).forward.__wrapped__)(*arguments)


def _interface(module: nn.Module) -> object:
    """The table in which the module's `forward` looks up its implementation, if it does."""
    forward = type(module).forward
    if not (inspect.isfunction(forward) and "experts_interface" in forward.__code__.co_freevars):
        return None
    return inspect.getclosurevars(forward).nonlocals["experts_interface"]


def uses_interface(module: nn.Module) -> bool:
    return _interface(module) is not None


def take_over(modules: list[nn.Module]) -> None:
    users: list[Any] = [module for module in modules if uses_interface(module)]
    # Quantised experts look the same name up in a table of their own.
    if any(_interface(module) is not moe.ALL_EXPERTS_FUNCTIONS for module in users):
        return
    for module in users:
        stock_name = str(module.config._experts_implementation).removeprefix("slantile_")
        if stock_name in _STOCK_NAMES:
            first = "gate_up_proj" if getattr(module, "has_gate", True) else "up_proj"
            module._slantile_experts = Experts(first)
            module.config._experts_implementation_internal = f"slantile_{stock_name}"


for _name in _STOCK_NAMES:
    moe.ExpertsInterface.register(f"slantile_{_name}", functools.partial(_forward, _name))
