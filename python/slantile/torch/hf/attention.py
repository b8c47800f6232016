"""Attention, through transformers' `AttentionInterface`.

Our implementations are named after the stock one that they replace: "slantile_sdpa" and
"slantile_eager". They hand it every call that `slantile.attention` cannot express.
"""

import dataclasses
import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from slantile import _core
from slantile.torch.dispatch import autocast, operators_for
from slantile.torch.hf import masks, probe
from slantile.torch.hf.subclass import Forward, names_in

_STOCK_NAMES = ("sdpa", "eager")
_BACKEND_FLAGS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn")
_UNDERSTOOD = {"dropout", "scaling", "softcap", "is_causal", "output_attentions"}


@dataclasses.dataclass(frozen=True)
class Attention:
    """Marks a module whose stock attention function is known to be plain attention."""

    stock_name: str
    # The keywords that would make the stock function compute something else, such as a bias.
    unsupported: tuple[str, ...]
    has_softcap: bool


def _stock_function(module: nn.Module, stock_name: str) -> Any:
    """Each model has its own eager function, which its attention module names as the default."""
    if stock_name != "eager":
        return ALL_ATTENTION_FUNCTIONS[stock_name]
    forward = inspect.unwrap(type(module).forward)
    names = [name for name in names_in(forward) if name.endswith("eager_attention_forward")]
    return forward.__globals__.get(names[0]) if len(names) == 1 else None


def _is_collecting_weights() -> bool:
    """Some models keep `output_attentions` from the attention function, and collect with hooks."""
    capturing = sys.modules.get("transformers.utils.output_capturing")
    collected = capturing._active_collector.get() if capturing else None
    return any("attentions" in x for x in collected or ())


def _visibility(
    stock_name: str, module: nn.Module, query: Tensor, key: Tensor, mask: Any, causal: bool | None
) -> masks.Visibility | None:
    if mask is not None:
        return masks.visibility_of(mask, query, key)
    # Without a mask, sdpa asks the module, and lines the first query up with the first key.
    queries = query.shape[2]
    causal = getattr(module, "is_causal", True) if causal is None else causal
    if stock_name == "sdpa" and causal and queries > 1:
        return masks.Visibility(causal=True, keys=queries) if queries <= key.shape[2] else None
    return masks.ALL_VISIBLE


def _attend(
    known: Attention, module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any
) -> Tensor | None:
    operators = operators_for(q, k, v)
    if not operators or options.get("dropout") or options.get("output_attentions") or q.ndim != 4:
        return None
    (batch, heads, queries, _), key_shape, value_shape = q.shape, k.shape, v.shape
    if not batch == key_shape[0] == value_shape[0] or heads % key_shape[1]:
        return None
    for name in known.unsupported:
        if options.get(name) is not None:
            return None
    scale, softcap = options.get("scaling"), options.get("softcap") if known.has_softcap else None
    if known.stock_name == "eager" and (scale is None or _is_collecting_weights()):
        return None
    seen = _visibility(known.stock_name, module, q, k, mask, options.get("is_causal"))
    q, k, v = autocast(q, k, v)
    if seen is None or isinstance(scale, Tensor) or not q.dtype is k.dtype is v.dtype:
        return None

    mask, causal, window, keys = seen
    if keys is not None and keys != key_shape[2]:
        k, v = k[:, :, :keys], v[:, :, :keys]
    rules = {"mask": mask, "causal": causal, "window": window, "scale": scale, "softcap": softcap}
    # The model wants the tokens before the heads. With one query, the two layouts are the same.
    if operators is not _core or queries == 1:
        result: Tensor = operators.attention(q, k, v, **rules).transpose(1, 2).contiguous()
    else:
        result = q.new_empty((batch, queries, heads, value_shape[3]))
        _core.attention(q, k, v, **rules, out=result.transpose(1, 2))
    return result


def _forward(
    stock_name: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any = None,
    *more: Any,
    **options: Any,
) -> Any:
    # A model that was merely built from an accelerated model's config has no mark.
    known = getattr(module, "_slantile_attention", None)
    if known is not None and known.stock_name == stock_name and not more:
        result = _attend(known, module, query, key, value, attention_mask, options)
        if result is not None:
            return result, None
    if isinstance(attention_mask, masks.LazyMask):
        attention_mask = attention_mask.dense()
    stock = _stock_function(module, stock_name)
    return stock(module, query, key, value, attention_mask, *more, **options)


def _keywords(function: Forward) -> set[str]:
    """The keywords that a function may read: its parameters, and the names that it quotes."""
    parameters = list(inspect.signature(function).parameters)[5:]
    constants = inspect.unwrap(function).__code__.co_consts
    return {*parameters, *(x for x in constants if isinstance(x, str) and x.isidentifier())}


def _is_plain(function: Forward, module: nn.Module, softcap: float | None) -> bool:
    """Whether an eager function computes what `slantile.attention` does."""
    heads = 2 * getattr(module, "num_key_value_groups", 1)
    q = probe.random(2, heads, 3, 8)
    k, v = probe.random(2, 2, 2, 5, 8, seed=1)
    visible = (probe.random(2, 1, 3, 5, seed=2) > 0).index_fill(3, torch.tensor(4), 1)
    mask = visible.float().log()
    options = {"scaling": 0.37, "dropout": 0.0, "softcap": softcap}
    result = probe.run(function, probe.stand_in(module), q, k, v, mask, **options)
    expected = _core.attention(q, k, v, mask=visible, scale=0.37, softcap=softcap)
    return isinstance(result, tuple) and probe.agrees(result[0], expected.transpose(1, 2))


def _recognise(module: nn.Module, stock_name: str) -> Attention | None:
    function = _stock_function(module, stock_name)
    keywords = _keywords(function)
    has_softcap = "softcap" in keywords
    if stock_name == "sdpa":
        is_plain = function.__module__ == "transformers.integrations.sdpa_attention"
    else:
        caps = (None, 1.5) if has_softcap else (None,)
        is_plain = "is_causal" not in keywords and all(_is_plain(function, module, c) for c in caps)
    unsupported = tuple(sorted(keywords - _UNDERSTOOD))
    return Attention(stock_name, unsupported, has_softcap) if is_plain else None


def _compares_name(method: object, stock_name: str) -> bool:
    code = inspect.unwrap(method).__code__ if inspect.isfunction(method) else None
    if code is None or "_attn_implementation" not in code.co_names:
        return False
    groups = (x for x in code.co_consts if isinstance(x, tuple | frozenset))
    return any(stock_name in constants for constants in (code.co_consts, *groups))


def _checks_name(module: nn.Module, stock_name: str) -> bool:
    """Whether the module's code would take another path if its attention had another name."""
    return any(
        name != "__init__" and _compares_name(method, stock_name)
        for kind in type(module).__mro__
        if kind not in PreTrainedModel.__mro__
        for name, method in vars(kind).items()
    )


def take_over(modules: list[nn.Module]) -> None:
    users: dict[int, list[Any]] = {}
    for module in modules:
        if "ALL_ATTENTION_FUNCTIONS" in names_in(type(module).forward) and "config" in vars(module):
            users.setdefault(id(module.config), []).append(module)
    for group in users.values():
        config = group[0].config
        stock_name = str(config._attn_implementation).removeprefix("slantile_")
        # transformers refuses to save a config that asks for the weights of any other attention.
        if stock_name not in _STOCK_NAMES or config.output_attentions:
            continue
        if not all(inspect.isfunction(_stock_function(module, stock_name)) for module in group):
            continue
        readers = {type(m): m for m in modules if vars(m).get("config") is config}
        if any(_checks_name(module, stock_name) for module in readers.values()):
            continue
        # A model that runs only with eager attention may need the weights, which ours do not give.
        if not any(getattr(m, flag, False) for m in readers.values() for flag in _BACKEND_FLAGS):
            continue
        for module in group:
            module._slantile_attention = _recognise(module, stock_name)
        if any(module._slantile_attention for module in group):
            # The public setter would also change the sub-configs, which have their own modules.
            config._attn_implementation_internal = f"slantile_{stock_name}"


# An unpickled model needs these too, and imports this module for the class of its marks.
for _name in _STOCK_NAMES:
    AttentionInterface.register(f"slantile_{_name}", functools.partial(_forward, _name))
    AttentionMaskInterface.register(f"slantile_{_name}", functools.partial(masks.make_mask, _name))
