"""Modules that compute a norm of the last axis, or an activation."""

import dataclasses
import itertools
from typing import Any

import torch
from torch import Tensor, nn

from slantile import _core
from slantile.torch.dispatch import DTYPES, in_layout_of, operators_for
from slantile.torch.hf import probe
from slantile.torch.hf.subclass import Forward, Maker

_ACTIVATIONS = ("silu", "gelu", "gelu_tanh", "quick_gelu", "sigmoid", "tanh")
# This eps is large enough to show in the result, and so is the place where a formula adds it.
_PROBE_EPS = 0.37
# A norm without weights is probed at a prime width, which no norm of groups can divide.
_PROBE_WIDTH = 23


@dataclasses.dataclass(frozen=True)
class Norm:
    eps_name: str  # the attribute that holds eps
    centred: bool  # layer_norm rather than rms_norm
    weight_offset: float
    # The stock module's type of result, for the types of the input and the weight that it accepts.
    result_types: dict[tuple[torch.dtype, torch.dtype], torch.dtype]

    def apply(
        self, operators: Any, x: Tensor, weight: Any, bias: Any, eps: float, dtype: torch.dtype
    ) -> Any:
        if self.centred:
            return operators.layer_norm(x, weight, bias, eps=eps, out_dtype=dtype)
        offset = self.weight_offset
        result = operators.rms_norm(x, weight, eps=eps, weight_offset=offset, out_dtype=dtype)
        return in_layout_of(x, result)


def norm_forward(stock: Forward) -> Forward:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        norm = self._slantile
        if norm is not None and len(args) == 1 and not kwargs:
            x, weight = args[0], getattr(self, "weight", None)
            bias = getattr(self, "bias", None) if norm.centred else None
            operators = operators_for(x, weight, bias)
            if operators and x.ndim and (weight is None or weight.shape == x.shape[-1:]):
                dtype = norm.result_types.get((x.dtype, (x if weight is None else weight).dtype))
                eps = getattr(self, norm.eps_name)
                if dtype is not None and isinstance(eps, float):
                    return norm.apply(operators, x, weight, bias, eps, dtype)
        return stock(self, *args, **kwargs)

    return forward


def activation_forward(stock: Forward) -> Forward:
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self._slantile is not None and len(args) == 1 and not kwargs:
            operators = operators_for(args[0])
            if operators:
                return in_layout_of(args[0], operators.activate(args[0], self._slantile))
        return stock(self, *args, **kwargs)

    return forward


def _run(module: nn.Module, x: Tensor, **attributes: object) -> Any:
    return probe.run(type(module).forward, probe.stand_in(module, **attributes), x)


def _find_activation(module: nn.Module) -> str | None:
    x = probe.random(2, 3, 16) * 3
    result = _run(module, x, training=False)
    for name in _ACTIVATIONS if result is not None else ():
        expected = _core.activate(x, name)
        if probe.agrees(result, expected) and probe.agrees(
            _run(module, x, training=True), expected
        ):
            return name
    return None


def _result_types(module: nn.Module, x: Tensor, parameters: dict[str, Any]) -> dict[Any, Any]:
    types = {}
    for pair in itertools.product(DTYPES, repeat=2):
        cast = {name: p if p is None else p.to(pair[1]) for name, p in parameters.items()}
        result = _run(module, x.to(pair[0]), **cast)
        if isinstance(result, Tensor) and result.dtype in DTYPES:
            types[pair] = result.dtype
    return types


def _find_norm(module: nn.Module) -> Norm | None:
    shapes: set[Any] = {p.shape for p in module.parameters()} or {
        getattr(module, "normalized_shape", (_PROBE_WIDTH,))
    }
    shape = shapes.pop()
    if shapes or not isinstance(shape, tuple) or len(shape) != 1 or shape[0] < 2:
        return None
    parameters = {
        name: None if real is None else probe.random(*shape, seed=seed)
        for seed, (name, real) in enumerate(module._parameters.items(), 1)
    }
    weight, bias = parameters.get("weight"), parameters.get("bias")
    # Some norms choose their axis by the number of dimensions.
    inputs = [probe.random(*batch, *shape) + 0.5 for batch in ((3,), (2, 3), (2, 2, 3))]
    forms = [(True, 0.0), (False, 0.0)] + ([] if weight is None else [(False, 1.0)])
    for eps_name in [name for name, value in vars(module).items() if isinstance(value, float)]:
        results = [
            _run(module, x, **parameters, **{eps_name: _PROBE_EPS}, training=x.ndim == 3)
            for x in inputs
        ]
        for centred, offset in forms:
            norm = Norm(eps_name, centred, offset, {})
            expected = (norm.apply(_core, x, weight, bias, _PROBE_EPS, x.dtype) for x in inputs)
            if all(map(probe.agrees, results, expected)):
                norm.result_types.update(_result_types(module, inputs[0], parameters))
                return norm
    return None


def recognise(module: nn.Module) -> tuple[Maker, object] | None:
    if module._modules or module._buffers or not module._parameters.keys() <= {"weight", "bias"}:
        return None
    if not module._parameters and (function := _find_activation(module)):
        return activation_forward, function
    norm = _find_norm(module)
    return None if norm is None else (norm_forward, norm)
