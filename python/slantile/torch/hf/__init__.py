"""Takes over the parts of a transformers model that are not linear layers.

`accelerate` imports this package only once transformers is loaded. No module is recognised by its
name: see `probe`.
"""

import copy

from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from slantile.torch.hf import attention, experts, functions, probe, rotary, rowwise, subclass


def _copy_configs(model: nn.Module) -> None:
    """Gives the model configs of its own, since another model may have been built from these."""
    copies: dict[int, object] = {}
    for module in model.modules():
        for name, value in vars(module).items():
            if isinstance(value, PretrainedConfig):
                vars(module)[name] = copy.deepcopy(value, copies)


def _convert(module: nn.Module) -> None:
    subclass.restore(module)
    if found := rowwise.recognise(module) or rotary.recognise(module):
        maker, settings = found
        subclass.convert(module, (maker,), settings)
        return
    makers: list[subclass.Maker] = []
    if rotary.is_applied_by(module):
        makers.append(rotary.fused_forward)
    if functions.are_called_by(module) and not experts.uses_interface(module):
        makers.append(functions.intercepting_forward)
    if makers:
        subclass.convert(module, tuple(makers))


def take_over(model: nn.Module) -> None:
    """Converts every transformers model that `model` is or contains."""
    roots = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    if not roots:
        return
    modules = list(nn.ModuleList(roots).modules())
    _copy_configs(model)
    with probe.plain_settings():
        for module in modules:
            _convert(module)
        attention.take_over(modules)
    experts.take_over(modules)
