"""Finds out what a module or function computes, by running it on a few random numbers.

Agreement at random points identifies a function only if it is smooth: a clamp or a branch could lie
beyond them. So a probe also watches PyTorch's operators, and fails at the first that is not smooth
arithmetic or a rearrangement. It runs a stand-in, so the real module and its hooks see nothing.
"""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import PretrainedConfig

_SMOOTH = frozenset(
    """
    add add_ sub mul mul_ div neg pow sqrt rsqrt reciprocal exp erf tanh sigmoid silu gelu sin cos
    mean sum var bmm _softmax native_layer_norm _fused_rms_norm
    _to_copy clone cat stack repeat alias view _unsafe_view expand unsqueeze squeeze transpose
    permute slice select split split_with_sizes
    """.split()  # noqa: SIM905
)
_SETTINGS = (bool, int, float, str, tuple, type(None), PretrainedConfig)
_MODULE_STATE = frozenset(vars(nn.Module()))


class _SmoothOnly(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket.__name__ not in _SMOOTH:
            raise NotImplementedError(f"{func} is not smooth")
        return func(*args, **kwargs or {})


@contextlib.contextmanager
def plain_settings() -> Iterator[None]:
    """Gives probes PyTorch's defaults, whatever the caller has set, and hides their warnings."""
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", enabled=False),
        torch.device("cpu"),
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("ignore")
        yield


def random(*shape: int, seed: int = 0) -> Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float32)


def stand_in(module: nn.Module, **attributes: object) -> Any:
    """A module of the same class with the same settings, but no tensors, children or hooks."""
    result = object.__new__(type(module))
    nn.Module.__init__(result)
    for name, value in vars(module).items():
        is_setting = isinstance(value, _SETTINGS) or callable(value)
        if is_setting and name not in _MODULE_STATE and name != "forward":
            vars(result)[name] = value
    vars(result).update({"training": module.training} | attributes)
    return result


def run(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The function's result, or None if it fails, is not smooth, or changes its arguments."""
    states = [(arg, dict(vars(arg))) for arg in args if isinstance(arg, nn.Module)]
    values = [(arg, arg.clone()) for arg in args if isinstance(arg, Tensor)]
    try:
        with _SmoothOnly():  # type: ignore[no-untyped-call]
            result = function(*args, **kwargs)
    except Exception:  # Unknown code may reject these arguments with any exception.
        return None
    for module, state in states:
        if any(name not in state or state[name] is not now for name, now in vars(module).items()):
            return None
    return result if all(torch.equal(*pair) for pair in values) else None


def agrees(result: object, expected: Tensor, tolerance: float = 1e-5) -> bool:
    return (
        isinstance(result, Tensor)
        and (result.shape, result.dtype) == (expected.shape, expected.dtype)
        and torch.allclose(result, expected, rtol=tolerance, atol=tolerance)
    )
