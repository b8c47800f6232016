"""Lets PEFT put a LoRA, which was trained on the original model, on a quantised one.

Quantising moves a scale for each channel from a layer's weights into the norm or the layer before
it. So a LoRA gets its input with that scale divided out, and its output scaled like the layer's.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from slantile._architectures import DOWN, GATE_UP, OUT, QKV
from slantile._quant import PackedQuantized
from slantile.models.reader import Reader
from slantile.torch import FlatQuantLinear

# These options of a LoRA would replace weights that hold the scales.
_REFUSED_OPTIONS = ("modules_to_save", "target_parameters", "trainable_token_indices")


class _Weight(PackedQuantized):
    """Has the attributes of a tensor that PEFT reads."""

    dtype = torch.uint8

    @property
    def device(self) -> Any:
        return self.codes.device

    @property
    def data(self) -> NoReturn:
        raise AttributeError("an adapter cannot be merged into quantised weights")


class AdaptableLinear(FlatQuantLinear, nn.Linear):  # type: ignore[misc]
    """PEFT wraps only an nn.Linear. Inside its wrapper, the channels are the original model's."""

    input_scale: Tensor
    output_scale: Tensor
    is_wrapped = False

    @property
    def weight(self) -> _Weight:  # type: ignore[override]
        return _Weight(**vars(super().weight))

    def forward(self, input: Tensor) -> Tensor:
        if not self.is_wrapped:
            return super().forward(input)
        return super().forward(input * self.input_scale) / self.output_scale


def _to_original(wrapper: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    return args[0] / wrapper.base_layer.input_scale, *args[1:]


def _from_original(wrapper: Any, args: tuple[Any, ...], output: Tensor) -> Any:
    return output * wrapper.base_layer.output_scale


def _check(config: Any) -> None:
    if config.peft_type != "LORA" or config.bias != "none":
        raise ValueError("a quantised model takes only LoRA adapters that train no biases")
    for option in _REFUSED_OPTIONS:
        if getattr(config, option, None):
            raise ValueError(f"a quantised model takes no adapter with {option}")


class _FindWrappers:
    """A forward pre-hook of the decoder. PEFT does not tell a layer that it has wrapped it."""

    def __init__(self, model: nn.Module, layers: dict[str, AdaptableLinear]) -> None:
        self._model, self._places = model, []
        for name, layer in layers.items():
            parent, _, child = name.rpartition(".")
            self._places.append((model.get_submodule(parent), child, layer))

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        for config in getattr(self._model, "peft_config", {}).values():
            _check(config)
        for parent, child, layer in self._places:
            found: Any = parent._modules[child]
            is_wrapped = found._modules.get("base_layer") is layer
            if is_wrapped != layer.is_wrapped:
                layer.is_wrapped = is_wrapped
            if is_wrapped and _to_original not in found._forward_pre_hooks.values():
                found.register_forward_pre_hook(_to_original)
                found.register_forward_hook(_from_original)


def make_adaptable(model: Any, source: Reader, dtype: torch.dtype) -> None:
    """Without the scales the layers stay as they are, and PEFT refuses them."""
    scales, described = source.channel_scales(), source.description
    layers: dict[str, Any] = {}
    for block in described.blocks if scales else ():
        sites = [site for site in block.sites if not site.layers[0].experts]
        inputs = [scales[site.layers[0].name] for site in sites]
        # The scales of the second and the fourth site are in the rows of the layer before them.
        by_head = inputs[OUT].view(described.key_heads, -1, described.head_dim)
        outputs = {sites[QKV].layers[-1]: by_head[:, 0].flatten()}
        if not block.router:
            outputs[sites[GATE_UP].layers[-1]] = inputs[DOWN]
        for site, scale in zip(sites, inputs, strict=True):
            for layer in site.layers:
                if type(module := model.get_submodule(layer.name)) is not FlatQuantLinear:
                    continue
                module.__class__ = AdaptableLinear
                output_scale = outputs.get(layer, torch.ones(()))
                module.register_buffer("input_scale", scale.to(dtype), persistent=False)
                module.register_buffer("output_scale", output_scale.to(dtype), persistent=False)
                layers[layer.name] = module
    if layers:
        model.model.register_forward_pre_hook(_FindWrappers(model, layers))
