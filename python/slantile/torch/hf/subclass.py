"""Replaces a module's `forward` by moving the module to a subclass that is made at run time.

The subclass keeps the name of the stock class, because transformers looks classes up by name. It
therefore cannot be pickled by name, and is pickled as the recipe that makes it.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import nn

from slantile.torch.layers import change_class

Forward = Callable[..., Any]
# A maker is a top-level function that turns the stock class's `forward` into ours.
Maker = Callable[[Forward], Forward]


def _new_instance(stock: Any, makers: tuple[Maker, ...]) -> nn.Module:
    return object.__new__(_subclass(stock, stock.forward, makers))


@functools.cache
def _subclass(
    stock: type[nn.Module], forward: Forward, makers: tuple[Maker, ...]
) -> type[nn.Module]:
    for maker in makers:
        forward = functools.wraps(forward)(maker(forward))

    def reduce(self: Any, protocol: int) -> Any:
        if stock_class(self) is not stock:  # Other code has made a subclass of ours.
            return stock.__reduce_ex__(self, protocol)
        return _new_instance, (stock, makers), self.__getstate__()

    names = {"__module__": stock.__module__, "__qualname__": stock.__qualname__}
    members = {"forward": forward, "__reduce_ex__": reduce}
    return type(stock.__name__, (stock,), names | members | {"_stock": stock, "_slantile": None})


def convert(module: nn.Module, makers: tuple[Maker, ...], settings: object = None) -> None:
    """The new `forward` finds `settings` as `self._slantile`."""
    stock: Any = type(module)
    change_class(module, _subclass(stock, stock.forward, makers))
    vars(module)["_slantile"] = settings


def stock_class(module: nn.Module) -> type[nn.Module]:
    kind: type[nn.Module] = vars(type(module)).get("_stock", type(module))
    return kind


def restore(module: nn.Module) -> None:
    """Undoes `convert`, if it was done."""
    if stock_class(module) is not type(module):
        change_class(module, stock_class(module))
        vars(module).pop("_slantile", None)


def names_in(function: Any) -> tuple[str, ...]:
    """The globals and attributes that the code of `function` names, beneath its decorators."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    return () if code is None else code.co_names
