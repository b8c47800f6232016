"""The quantised linear layer, for inference."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as torch_module

from slantile import _core
from slantile._formats import format_named, weight_format
from slantile._quant import PACKED_VERSION, PackedExperts, PackedQuantized, Quantized
from slantile.torch import dispatch, quant_ops

# Weights are converted to float32 this many values at a time.
_VALUES_PER_STEP = 1 << 22
# The attribute of a tensor under which SharedInput leaves (layers, their tokens).
_SHARED_TOKENS = "_slantile_tokens"
_VERSION_KEY = "weight_version"


def _is_transformed() -> bool:
    """Whether tensors may carry derivatives that their `requires_grad` does not show."""
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def _needs_operators() -> bool:
    return torch.compiler.is_compiling() or dispatch.is_observed() or _is_transformed()


@torch.library.custom_op("slantile::_refuse_gradient", mutates_args=())
def _refuse_gradient(grad: Tensor, shape: list[int]) -> Tensor:
    """Raises inside an operator, so that a compiled model fails in `backward`, not in tracing."""
    raise RuntimeError("FlatQuantLinear has no gradient: it is for inference")


@_refuse_gradient.register_fake
def _(grad: Tensor, shape: list[int]) -> Tensor:
    return grad.new_empty(shape)


class _NoGradient(torch.autograd.Function):
    """Keeps a result in the graph. A detached one would silently spoil the model's gradients."""

    generate_vmap_rule = True

    @staticmethod
    def forward(result: Tensor, input: Tensor) -> Tensor:
        return result.clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.shape = inputs[1].shape

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        return None, _refuse_gradient(grad, ctx.shape)


class _NoDerivative(_NoGradient):
    """Refuses forward mode too. It is a separate class because torch.compile rejects a `jvp`."""

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Tensor:
        raise NotImplementedError("FlatQuantLinear has no derivative: it is for inference")


def without_derivatives(result: Tensor, input: Tensor) -> Tensor:
    """`result`, such that differentiating it by `input` raises."""
    if _is_transformed():
        result = _NoDerivative.apply(result, input)
    elif input.requires_grad and torch.is_grad_enabled():
        result = _NoGradient.apply(result, input)
    return result


class PackedModule(nn.Module):
    """Keeps packed weights in place, as bytes, which are safe from `.to(dtype)`.

    The state dict has the version of their layout. One without it is of version 1.
    """

    weight_codes: Tensor
    weight_scales: Tensor

    def __init__(self, weight: PackedQuantized | PackedExperts) -> None:
        super().__init__()
        self.weight_format = weight.format
        self.register_buffer("weight_codes", torch.as_tensor(weight.codes))
        self.register_buffer("weight_scales", torch.as_tensor(weight.scales))

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + _VERSION_KEY] = torch.tensor(PACKED_VERSION)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        if (version := int(state_dict.pop(prefix + _VERSION_KEY, 1))) != PACKED_VERSION:
            raise ValueError(
                f"{prefix}{_VERSION_KEY} is {version}, and this slantile reads {PACKED_VERSION}; "
                "load the state dict with the slantile that saved it"
            )
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class FlatQuantLayer(PackedModule):
    """Packed weights, and the transform and quantisation of their input."""

    p1: Tensor
    p2: Tensor | None
    bias: Tensor | None

    def __init__(
        self,
        weight: PackedQuantized | PackedExperts,
        p1: Tensor,
        p2: Tensor | None,
        bias: Tensor | None,
        format: str,
        clip_ratio: float,
        dst_max: float,
    ) -> None:
        super().__init__(weight)
        self.out_features, self.in_features = weight.shape
        self.format = format
        self.clip_ratio = clip_ratio
        self.dst_max = dst_max
        for name, tensor in (("p1", p1), ("p2", p2), ("bias", bias)):
            self.register_buffer(
                name, None if tensor is None else tensor.detach().clone().contiguous()
            )

    def _rows(self, input: Tensor) -> Tensor:
        if input.ndim == 0 or input.shape[-1] != self.in_features:
            raise ValueError(
                f"input has shape {list(input.shape)}; expected [..., {self.in_features}]"
            )
        # The input is flattened so that flat_quant never reads [batch, M, N] as tokens of M x N.
        rows = input.detach().reshape(-1, self.in_features)
        return rows.to(self.p1.dtype) if torch.is_autocast_enabled(input.device.type) else rows

    def quantize(self, input: Tensor) -> Quantized:
        """The transformed tokens of `input`, as the layer multiplies them."""
        rows = self._rows(input)
        if _needs_operators():
            codes, scales = quant_ops.flat_quant(
                rows, self.p1, self.p2, self.format, self.clip_ratio, self.dst_max
            )
            return Quantized(codes, scales, self.format, (rows.shape[0], self.in_features))
        tokens: Quantized = _core.flat_quant(
            rows,
            self.p1,
            self.p2,
            format=self.format,
            clip_ratio=self.clip_ratio,
            dst_max=self.dst_max,
        )
        return tokens

    def extra_repr(self) -> str:
        m = self.p1.shape[0]
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"factors={m}x{self.in_features // m}, format={self.format!r}, "
            f"weight_format={self.weight_format!r}, bias={self.bias is not None}"
        )


class FlatQuantLinear(FlatQuantLayer):
    """quant_matmul(flat_quant(x, p1, p2), weight) + bias, in the type of `x`.

    `weight` [out_features, in_features] already holds the inverse of the transform; `from_linear`
    makes it from a plain layer. `format` is that of the activations. By default it is the weights'
    own, or "int8" for weights of over four bits.
    """

    def __init__(
        self,
        weight: Quantized | PackedQuantized,
        p1: Tensor,
        p2: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        format: str | None = None,
        clip_ratio: float = 1.0,
        dst_max: float = 0.0,
    ) -> None:
        if not isinstance(weight, Quantized | PackedQuantized):
            raise TypeError(f"weight is of type {type(weight).__name__}; expected a Quantized")
        packed: PackedQuantized = _core.pack(weight) if isinstance(weight, Quantized) else weight
        if format is None:
            format = "int8" if format_named(packed.format).bits > 4 else packed.format
        super().__init__(packed, p1, p2, bias, format, clip_ratio, dst_max)
        # With no tokens the operators only check their arguments, which reports mistakes now.
        nothing = self.quantize(p1.new_empty((0, self.in_features)))
        _core.quant_matmul(nothing, packed, bias=self.bias)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle from version 0.2.0 has only the format of the activations.
        super().__setstate__({"weight_format": weight_format(state["format"])} | state)  # type: ignore[no-untyped-call]

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        p1: Tensor,
        p2: Tensor | None = None,
        *,
        format: str = "int4",
        clip_ratio: float = 1.0,
        dst_max: float = 0.0,
        weight_clip_ratio: float = 1.0,
    ) -> "FlatQuantLinear":
        """The layer that approximates `linear`, with the factors' inverses folded into its weights.

        The factors are rounded to the type of the weights first, and those are what is inverted.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear is of type {type(linear).__name__}; expected an nn.Linear")
        weight = linear.weight.detach()
        p1 = p1.detach().to(weight.dtype)
        p2 = None if p2 is None or p2.shape == (0, 0) else p2.detach().to(weight.dtype)
        _core.flat_quant(weight[:0], p1, p2, format=format, clip_ratio=clip_ratio, dst_max=dst_max)
        if not 0 < weight_clip_ratio <= 1 or (
            format_named(format).group and weight_clip_ratio != 1
        ):
            raise ValueError(
                f"weight_clip_ratio is {weight_clip_ratio}; expected more than 0 and at most 1, "
                "and 1 with group scales such as mxfp4's"
            )
        folded = _fold(weight, p1, p2, weight_format(format), weight_clip_ratio, dst_max)
        return cls(
            folded, p1, p2, linear.bias, format=format, clip_ratio=clip_ratio, dst_max=dst_max
        )

    @property
    def weight(self) -> PackedQuantized:
        return PackedQuantized(
            self.weight_codes,
            self.weight_scales,
            self.weight_format,
            (self.out_features, self.in_features),
        )

    def forward(self, input: Tensor) -> Tensor:
        readers, tokens = getattr(input, _SHARED_TOKENS, ((), None))
        if tokens is None or self not in readers:
            tokens = self.quantize(input)
        result: Tensor
        if _needs_operators():
            result = quant_ops.quant_matmul(
                tokens.codes,
                tokens.scales,
                self.weight_codes,
                self.weight_scales,
                self.format,
                [self.out_features, self.in_features],
                self.bias,
                input.dtype,
                self.weight_format,
            )
        else:
            result = _core.quant_matmul(tokens, self.weight, bias=self.bias, out_dtype=input.dtype)
        return without_derivatives(result.view(*input.shape[:-1], self.out_features), input)


class SharedInput:
    """A forward pre-hook that quantises a module's input once, for layers with one transform.

    The quantised tokens are attached to a new view of the input, so they last for that call and no
    layer has state. Where other code could edit the input in between, each layer quantises its own.
    """

    def __init__(self, readers: Sequence[FlatQuantLinear]) -> None:
        self.readers = tuple(readers)

    def _is_alone(self, module: nn.Module) -> bool:
        """Whether no other hook or wrapper sees the input after this hook.

        An edit cannot be detected afterwards: neither inference mode nor `.data` counts versions.
        """
        if torch_module._global_forward_pre_hooks or torch_module._global_forward_hooks:
            return False
        if module._forward_hooks or list(module._forward_pre_hooks.values())[-1] is not self:
            return False
        children = list(module._modules.values())
        for layer in self.readers:
            if layer._forward_pre_hooks or layer._forward_hooks or "forward" in layer.__dict__:
                return False
            if layer not in children:
                return False
        return True

    def _tagged(self, input: Tensor) -> Tensor:
        view = input.view_as(input)
        setattr(view, _SHARED_TOKENS, (self.readers, self.readers[0].quantize(input)))
        return view

    def __call__(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        if not self._is_alone(module):
            return args, kwargs
        if args:
            return (self._tagged(args[0]), *args[1:]), kwargs
        return args, {**kwargs, "hidden_states": self._tagged(kwargs["hidden_states"])}


def _inverse_transposed(factor: Tensor, name: str) -> Tensor:
    wide = factor.double()
    # Above this condition number, float32 rounding costs the weights more than 4-bit codes do.
    if not wide.isfinite().all() or not torch.linalg.cond(wide) < 2.0**20:
        raise ValueError(f"{name} is singular, nearly so, or not finite; expected it to invert")
    inverse: Tensor = torch.linalg.inv(wide)
    return inverse.T.float()


def _fold(
    weight: Tensor, p1: Tensor, p2: Tensor | None, format: str, clip_ratio: float, dst_max: float
) -> Quantized:
    """Quantises p1^-T @ w @ p2^-T for each row w, which undoes the transform of x."""
    left = _inverse_transposed(p1, "p1")
    right = None if p2 is None else _inverse_transposed(p2, "p2")
    parts = [
        _core.flat_quant(
            rows.float(), left, right, format=format, clip_ratio=clip_ratio, dst_max=dst_max
        )
        for rows in weight.split(_VALUES_PER_STEP // weight.shape[1])
    ]
    codes = torch.cat([part.codes for part in parts])
    scales = torch.cat([part.scales for part in parts])
    return Quantized(codes, scales, format, (weight.shape[0], weight.shape[1]))
