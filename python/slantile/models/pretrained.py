"""Registers slantile's checkpoints with transformers, so that `from_pretrained` loads them.

A checkpoint has no file of a name that transformers looks for. So where this module is not
imported, `from_pretrained` finds no weights and raises, rather than make up random ones.
"""

from pathlib import Path
from typing import Any

import torch
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from slantile import _folders
from slantile._checkpoint import OUTER, QUANT_METHOD
from slantile.models import architecture, loading


@register_quantization_config(QUANT_METHOD)
class SlantileConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """It has no settings: the manifest has them all."""

    def __init__(self, **_: Any) -> None:
        self.quant_method: Any = QUANT_METHOD


@register_quantizer(QUANT_METHOD)
class SlantileQuantizer(HfQuantizer):  # type: ignore[misc]
    """Hides the model's modules from transformers' loader, and then fills them as `load` does."""

    requires_calibration = True

    def validate_environment(self, *args: Any, **kwargs: Any) -> None:
        architecture.check_transformers()

    def update_device_map(self, device_map: Any) -> None:
        devices = set(device_map.values()) if isinstance(device_map, dict) else {None}
        if len(devices) != 1:
            raise ValueError(f"device_map is {device_map!r}; expected one device for the model")
        device = devices.pop()
        self._device = loading.choose_device(f"cuda:{device}" if type(device) is int else device)

    def update_attn_implementation(self, config: Any) -> Any:
        # This is the last hook that sees the config before transformers looks for the weights.
        config.transformers_weights = OUTER
        return config

    def _process_model_before_weight_loading(self, model: Any, **kwargs: Any) -> None:
        self._folder = Path(kwargs["checkpoint_files"][0]).parent
        self._dtype: torch.dtype = model.config.dtype
        self._hidden = dict(model._modules)
        model._modules.clear()
        # transformers finds a model's device from its first parameter.
        model.placeholder = torch.nn.Parameter(torch.empty(0), requires_grad=False)
        model.all_tied_weights_keys = {}
        model._keys_to_ignore_on_load_missing = {"placeholder"}
        model._keys_to_ignore_on_load_unexpected = {".*"}

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> None:
        model._modules.update(self._hidden)
        del self._hidden, model.placeholder, model.config.transformers_weights
        if not Path(model.name_or_path).is_dir():
            # transformers has fetched one file from the hub, into a folder named after the commit.
            _folders.complete_snapshot(model.name_or_path, self._folder)
        source = loading.open_reader(self._folder)
        architecture.check_parameters(model, source.description)
        architecture.make_rotary_embedding(model)
        loading.fill(model, source, self._device, self._dtype)

    def is_serializable(self, *args: Any, **kwargs: Any) -> bool:
        return False

    @property
    def is_trainable(self) -> bool:
        return False
