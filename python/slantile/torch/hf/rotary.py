"""Rotary embeddings: the module that makes the tables, and the function that applies them."""

import dataclasses
import functools
import inspect
import math
import types
from typing import Any

import torch
from torch import Tensor, nn

from slantile import _core
from slantile._architectures import ROPE_PARAMETERS
from slantile.torch.dispatch import in_layout_of, operators_for
from slantile.torch.hf import probe
from slantile.torch.hf.subclass import Forward, Maker, names_in

_APPLY = "apply_rotary_pos_emb"
# Under these types, the frequencies follow the length of the batch's longest sequence.
_FOLLOW_LENGTH = ("dynamic", "longrope")
_LAYOUTS = ("halves", "interleaved", "single")


def _laid_out(table: Tensor, layout: str) -> Tensor:
    """A table with one column for each pair, in the layout that the model expects."""
    if layout == "single":
        return table
    if layout == "interleaved":
        return torch.stack((table, table), -1).flatten(-2)
    both = torch.stack((table, table), -2)
    result = both.flatten(-2)
    # This attribute tells `_fused` that the two halves are equal. A view follows in-place edits.
    result._slantile_half = both[..., 0, :]  # type: ignore[attr-defined]
    return result


@dataclasses.dataclass
class Tables:
    """How to make the tables of one kind of layer."""

    prefix: str  # of the module's attributes `inv_freq` and `attention_scaling`
    parameters: dict[str, Any]  # for rope_frequencies
    frequencies: Tensor
    scale: float
    layout: str = _LAYOUTS[0]
    dtype: torch.dtype | None = None  # if it is not that of the hidden states

    def make(self, operators: Any, x: Tensor, positions: Tensor, frequencies: Tensor) -> Any:
        dtype = self.dtype or x.dtype
        cos, sin = operators.rope_table(positions, frequencies, self.scale, out_dtype=dtype)
        return _laid_out(cos, self.layout), _laid_out(sin, self.layout)

    def for_length(self, length: int) -> "Tables":
        frequencies, scale = _core.rope_frequencies(**self.parameters, seq_len=length)
        return dataclasses.replace(self, frequencies=torch.from_numpy(frequencies), scale=scale)

    def current_frequencies(self, module: nn.Module) -> Tensor | None:
        """Our frequencies, unless the module's own have been changed to something else."""
        theirs = getattr(module, f"{self.prefix}inv_freq")
        scale = getattr(module, f"{self.prefix}attention_scaling")
        if theirs.shape != self.frequencies.shape or theirs.requires_grad or not theirs.is_cpu:
            return None
        if not isinstance(scale, float | int) or abs(scale - self.scale) > 1e-6 * self.scale:
            return None
        # `model.to(dtype)` rounds the module's frequencies, which is no change of meaning.
        limits = torch.finfo(theirs.dtype)
        rtol, atol = max(limits.eps, 1e-5), limits.smallest_normal * limits.eps
        if torch.compiler.is_compiling():
            close = torch.isclose(theirs.double(), self.frequencies, rtol, atol).all()
            return torch.where(close, self.frequencies, theirs)
        pairs = zip(theirs.tolist(), self.frequencies.tolist(), strict=True)
        is_close = all(math.isclose(a, b, rel_tol=rtol, abs_tol=atol) for a, b in pairs)
        return self.frequencies if is_close else None


def tables_forward(stock: Forward) -> Forward:
    def forward(self: Any, x: Tensor, position_ids: Tensor, layer_type: str | None = None) -> Any:
        arguments = (x, position_ids) if layer_type is None else (x, position_ids, layer_type)
        tables = (self._slantile or {}).get(layer_type)
        operators = operators_for(x)
        if not (tables and operators and position_ids.ndim == 2 and position_ids.numel()):
            return stock(self, *arguments)
        if position_ids.dtype not in (torch.int64, torch.int32):
            return stock(self, *arguments)
        if tables.parameters["rope_type"] not in _FOLLOW_LENGTH:
            frequencies = tables.current_frequencies(self)
            if frequencies is None:
                return stock(self, *arguments)
            return tables.make(operators, x, position_ids, frequencies)

        # The stock module updates its frequencies as it runs, and may have further rules for long
        # sequences. So ours replace its result only where the two agree.
        theirs = stock(self, *arguments)
        if torch.compiler.is_compiling():
            return theirs
        tables = tables.for_length(max(int(position_ids.max()), 0) + 1)
        frequencies = tables.current_frequencies(self)
        if frequencies is None:
            return theirs
        ours = tables.make(operators, x, position_ids, frequencies)
        return ours if probe.agrees(theirs[0], ours[0], 0.01) else theirs

    return forward


def _parameters(config: Any, layer_type: str | None) -> dict[str, Any]:
    given = getattr(config, "rope_parameters", None) or {}
    given = given if layer_type is None else given.get(layer_type) or {}
    found = {name: given.get(name) for name in ROPE_PARAMETERS}
    found["max_position_embeddings"] = getattr(config, "max_position_embeddings", None)
    found["rope_type"] = given.get("rope_type", given.get("type", "default"))
    return {name: value for name, value in found.items() if value is not None}


def _find_tables(module: Any, layer_type: str | None) -> Tables | None:
    prefix = "" if layer_type is None else f"{layer_type}_"
    theirs = module._buffers.get(f"{prefix}inv_freq")
    if theirs is None or theirs.ndim != 1 or not hasattr(module, f"{prefix}attention_scaling"):
        return None
    parameters = _parameters(module.config, layer_type)
    parameters["head_dim"] = 2 * len(theirs)
    try:
        frequencies, scale = _core.rope_frequencies(**parameters)
    except (TypeError, ValueError):
        return None
    tables = Tables(prefix, parameters, torch.from_numpy(frequencies), scale)

    # The stand-in has the plain type, so that it leaves its frequencies alone.
    attributes = {
        f"{prefix}inv_freq": tables.frequencies.float(),
        f"{prefix}attention_scaling": scale,
        "rope_type": "default" if layer_type is None else {layer_type: "default"},
    }
    x, positions = probe.random(2, 3, 4), torch.tensor([[0, 1, 2], [37, 5, 90]])
    more = () if layer_type is None else (layer_type,)
    wide, narrow = (
        probe.run(type(module).forward, probe.stand_in(module, **attributes), y, positions, *more)
        for y in (x, x.bfloat16())
    )
    if not all(isinstance(result, tuple) and len(result) == 2 for result in (wide, narrow)):
        return None
    tables.dtype = None if narrow[0].dtype is torch.bfloat16 else torch.float32
    for tables.layout in _LAYOUTS:
        expected = tables.make(_core, x, positions, tables.frequencies)
        if all(probe.agrees(*pair, 1e-4) for pair in zip(wide, expected, strict=True)):
            return tables
    return None


def recognise(module: nn.Module) -> tuple[Maker, object] | None:
    if not (module._buffers and "config" in vars(module) and hasattr(module, "rope_type")):
        return None
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    if names not in (["x", "position_ids"], ["x", "position_ids", "layer_type"]):
        return None
    kinds = list(module.rope_type) if isinstance(module.rope_type, dict) else [None]
    found = {kind: tables for kind in kinds if (tables := _find_tables(module, kind))}
    return (tables_forward, found) if found else None


@functools.cache
def _rotates_halves(apply: Forward, spare_columns: int) -> bool:
    """Whether apply(q, k, cos, sin) is `rope`, for heads that much wider than the tables."""
    q, k = (probe.random(2, heads, 5, 12 + spare_columns, seed=heads) for heads in (4, 2))
    cos, sin = probe.random(2, 2, 5, 6)
    result = probe.run(apply, q, k, torch.cat((cos, cos), -1), torch.cat((sin, sin), -1))
    expected = [_core.rope(x, cos, sin) for x in (q, k)]
    return (
        isinstance(result, tuple) and len(result) == 2 and all(map(probe.agrees, result, expected))
    )


def _rotate(operators: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Any:
    """The result has the layout of `x`, as that of the stock function has."""
    if x.is_contiguous():
        return operators.rope(x, cos, sin)
    if operators is _core:
        return _core.rope(x, cos, sin, out=torch.empty_like(x))
    return in_layout_of(x, operators.rope(x, cos, sin))


def _fused(scope: dict[str, Any]) -> Forward:
    stock = scope[_APPLY]
    is_whole, is_partial = _rotates_halves(stock, 0), _rotates_halves(stock, 4)

    def fits(x: Tensor, table: Tensor) -> bool:
        if x.ndim != 4 or x.dtype is not table.dtype:
            return False
        (batch, _, tokens, width), (tables, rows, pairs) = x.shape, table.shape
        is_wide_enough = width == 2 * pairs or (is_partial and width > 2 * pairs)
        return is_wide_enough and tokens == rows and tables in (1, batch)

    def apply(*args: Any, **kwargs: Any) -> Any:
        if is_whole and len(args) == 4 and not kwargs and scope[_APPLY] is stock:
            q, k = args[:2]
            cos = getattr(args[2], "_slantile_half", None)
            sin = getattr(args[3], "_slantile_half", None)
            if cos is not None and sin is not None:
                operators = operators_for(q, k, cos, sin)
                if operators and fits(q, cos) and fits(k, cos):
                    return _rotate(operators, q, cos, sin), _rotate(operators, k, cos, sin)
        return scope[_APPLY](*args, **kwargs)

    return apply


def is_applied_by(module: nn.Module) -> bool:
    forward = type(module).forward
    if _APPLY not in names_in(forward):
        return False
    apply = inspect.unwrap(forward).__globals__.get(_APPLY)
    return callable(apply) and _rotates_halves(apply, 0)


def fused_forward(stock: Any) -> Forward:
    """The same code as `stock`, under the same decorators, but calling our `rope`.

    transformers has no extension point for this function. Replacing it in the model's Python module
    would affect other models, so the copy gets globals of its own.
    """
    scope, cells = stock.__globals__, stock.__closure__
    inner = getattr(stock, "__wrapped__", None)
    if inner is None:
        # torch.compile would look for the globals in the module that `__name__` names.
        scope = {name: value for name, value in scope.items() if name != "__name__"}
        scope[_APPLY] = _fused(stock.__globals__)
    elif cells:
        cells = tuple(
            types.CellType(fused_forward(inner)) if cell.cell_contents is inner else cell
            for cell in cells
        )
    result = types.FunctionType(stock.__code__, scope, None, stock.__defaults__, cells)
    result.__kwdefaults__ = stock.__kwdefaults__
    return result
