"""The masks of an accelerated model, for transformers' `AttentionMaskInterface`."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from transformers import masking_utils

from slantile.torch.dispatch import is_observed, operators_for

_SLIDING = masking_utils.sliding_window_causal_mask_function(1)
# These methods read no values. Nor do a tensor's properties, apart from these views.
_METADATA = {
    "size", "dim", "numel", "stride", "storage_offset", "element_size", "untyped_storage",
    "is_contiguous", "is_floating_point", "is_complex", "is_conj", "is_neg", "is_inference",
    "_is_view", "__get__", "__len__",
}  # fmt: skip
_VIEWS = {getattr(Tensor, name).__get__ for name in ("data", "T", "mT", "H", "mH", "real")}


class Visibility(NamedTuple):
    """The keys that each query sees, in the terms of `slantile.attention`."""

    mask: Tensor | None = None
    causal: bool = False
    window: int | None = None
    keys: int | None = None  # Only this many keys count. A static cache has empty room after them.


ALL_VISIBLE = Visibility()


class LazyMask(Tensor):
    """Stands for the stock [B, 1, Tq, Tk] mask, which is built only if other code uses it.

    Our attention reads `visibility`. That becomes None once the stock mask exists, since whoever
    asked for it may edit it.
    """

    visibility: Visibility | None
    build: Callable[[], Tensor]
    built: Tensor

    def dense(self) -> Tensor:
        if self.visibility is not None:
            self.built, self.visibility = self.build(), None
        return self.built

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", None) in _METADATA and func not in _VIEWS:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        args, kwargs = tree_map_only(cls, cls.dense, (args, kwargs or {}))
        return func(*args, **kwargs)


def _closure(function: Any, like: Any) -> Any:
    """The one value that `function` has captured, if it has the same code as `like`."""
    is_alike = getattr(function, "__code__", None) is like.__code__
    return function.__closure__[0].cell_contents if is_alike else None


def _rule(function: Any) -> Visibility | None:
    """What one of transformers' own mask functions means."""
    if function is masking_utils.causal_mask_function:
        return Visibility(causal=True)
    if function is getattr(masking_utils, "bidirectional_mask_function", NotImplemented):
        return ALL_VISIBLE
    parts = _closure(function, _SLIDING)
    if parts and parts[1:] == (masking_utils.causal_mask_function,):
        window = _closure(parts[0], _closure(_SLIDING, _SLIDING)[0])
        if isinstance(window, int) and window > 0:
            return Visibility(causal=True, window=window)
    return None


def make_mask(stock_name: str, **arguments: Any) -> Any:
    """A mask that means what the one for the attention `stock_name` would."""
    stock = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[stock_name]
    if torch.compiler.is_compiling():
        return stock(**arguments)
    padding, device = arguments.get("attention_mask"), torch.device(arguments.get("device", "cpu"))
    rule = _rule(arguments.get("mask_function", masking_utils.causal_mask_function))
    if rule is None or device.type != "cpu" or is_observed() or not operators_for():
        return stock(**arguments)

    # A static cache goes on to advance its offset in place.
    queries = arguments["q_length"]
    start = arguments["q_offset"] = int(arguments.get("q_offset", 0))
    batch, room = arguments["batch_size"], arguments["kv_length"]
    first = int(arguments.get("kv_offset", 0))
    keys = start + queries - first if rule.causal else room
    if not 0 < keys <= room:
        return stock(**arguments)
    if padding is not None:
        if padding.ndim != 2 or padding.shape[0] != batch or padding.shape[1] < first + keys:
            return stock(**arguments)
        padding = padding[:, first : first + keys]
        padding = None if padding.all() else padding

    if padding is None and keys == room and (rule.window is None or room < rule.window):
        # Here transformers gives no mask, and some models then pass keys of another length.
        if not rule.causal and arguments.get("allow_is_bidirectional_skip"):
            return None
        may_skip = stock_name == "sdpa" and arguments.get("allow_is_causal_skip", True)
        if rule.causal and may_skip and queries in (1, room):
            return None
    dtype = torch.bool if stock_name == "sdpa" else arguments.get("dtype", torch.float32)
    blank = torch.zeros((), dtype=dtype, device=device).expand(batch, 1, queries, room)
    mask = blank.as_subclass(LazyMask)
    mask.visibility = rule._replace(mask=padding, keys=keys)
    arguments |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    mask.build = functools.partial(stock, **arguments)
    return mask


def visibility_of(mask: Tensor, query: Tensor, key: Tensor) -> Visibility | None:
    """What a mask hides, or None if it does more than hide keys."""
    if isinstance(mask, LazyMask):
        sizes = (query.shape[0], 1, query.shape[2], key.shape[2])
        if mask.visibility is not None and mask.shape == sizes:
            return mask.visibility
        mask = mask.dense()
    if not isinstance(mask, Tensor) or mask.ndim != 4 or mask.shape[3] != key.shape[2]:
        return None
    if mask.dtype is torch.bool:
        return Visibility(mask)
    if torch.compiler.is_compiling() or mask.requires_grad or not mask.is_floating_point():
        return None
    visible = mask == 0
    only_hides = (visible | (mask <= torch.finfo(mask.dtype).min)).all()
    return Visibility(visible) if only_hides else None
