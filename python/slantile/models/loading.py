"""Loads a checkpoint of any kind as a transformers model that runs on slantile's kernels."""

import os
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import nn

import slantile as st
from slantile._architectures import read_fields
from slantile._files import read_json_object
from slantile.models import architecture, ascend, checkpoint, reader, storage
from slantile.models.layers import NarrowEmbedding, NarrowLinear, SimulatedLinear
from slantile.torch.layers import take_over_transformers
from slantile.torch.quant_linear import SharedInput

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def choose_device(device: str | torch.device | None) -> torch.device:
    usable = st.info()["cuda"] and torch.cuda.is_available()
    try:
        chosen = torch.device("cpu" if device is None else device)
    except RuntimeError:
        chosen = torch.device("meta")
    if chosen.type not in ("cpu", "cuda"):
        raise ValueError(f"device is {str(device)!r}; expected cpu, cuda or cuda:N")
    if chosen.type == "cuda" and not (usable and (chosen.index or 0) < torch.cuda.device_count()):
        raise ValueError(
            f"device is {str(device)!r}, which needs that GPU and a CUDA build of slantile"
        )
    return chosen


def is_quantized(folder: Path) -> bool:
    return (folder / checkpoint.MANIFEST).exists() or (folder / ascend.DESCRIPTION).exists()


def open_reader(folder: Path) -> reader.Reader:
    if (folder / checkpoint.MANIFEST).exists():
        manifest = checkpoint.read_manifest(folder)
        return checkpoint.CheckpointReader(folder, manifest, folder / checkpoint.MANIFEST)
    if (folder / "outer.safetensors").exists():
        raise ValueError(f"{folder} has no {checkpoint.MANIFEST}: it is unfinished, or cut short")
    fields = read_fields(folder / "config.json")
    if (folder / ascend.DESCRIPTION).exists():
        return ascend.AscendReader(folder)
    if fields.get("quantization_config"):
        raise ValueError(f"{folder} is quantised by another library; expected 16-bit weights")
    return reader.plain(folder)


def _install(model: Any, group: reader.Group, dtype: torch.dtype, simulate: bool) -> None:
    modules: list[Any] = []
    for name, layer in group.items():
        try:
            module = layer.module(dtype)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{model.name_or_path}: {name}: {error}") from None
        modules.append(module)
        model.set_submodule(name, SimulatedLinear(layer) if simulate else module)
    if len(modules) > 1 and not simulate:
        for module in modules:
            module.p1, module.p2 = modules[0].p1, modules[0].p2
        parent = model.get_submodule(name.rpartition(".")[0])
        parent.register_forward_pre_hook(SharedInput(modules), with_kwargs=True)


def head_is_tied(model: Any, source: reader.Reader) -> bool:
    """Whether lm_head is the embedding. It is not if the files hold two tables that differ."""
    if not model.config.tie_word_embeddings or type(model.lm_head) is not nn.Linear:
        return False
    shape = model.lm_head.weight.shape
    return _HEAD not in source.tensors or torch.equal(
        source.parameter(_HEAD, shape), source.parameter(_EMBEDDING, shape)
    )


def _fill(model: Any, source: reader.Reader, dtype: torch.dtype) -> None:
    """Gives every parameter its value. Matrices keep their stored type if it is the narrower."""
    tied = head_is_tied(model, source)
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        owner, _, attribute = name.rpartition(".")
        if name == _HEAD and tied:
            model.lm_head.weight = model.model.embed_tokens.weight
            continue
        value = source.parameter(name, empty.shape)
        if value.ndim == 1 or dtype != torch.float32:
            value = value.to(dtype)
        setattr(model.get_submodule(owner), attribute, nn.Parameter(value, requires_grad=False))
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = NarrowLinear
    model.model.embed_tokens.__class__ = NarrowEmbedding
    model.model.embed_tokens.register_buffer("like", torch.empty(0, dtype=dtype), persistent=False)


def _refuse_saving(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError("transformers could not load this model again; copy its folder instead")


def load(
    model: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | None = None,
    simulate: bool = False,
) -> Any:
    """A model for inference, from a folder or from OWNER/NAME on the Hugging Face hub.

    It may come from `quantize`, be in vllm-ascend's FlatQuant layout, or be unquantised. It runs on
    the CPU unless `device` names a GPU. `dtype` is that of the activations: by default float32 on a
    CPU and bfloat16 on a GPU. With `simulate`, quantised layers hold float32 weights and torch
    rounds their inputs, as in calibration.
    """
    target = choose_device(device)
    if dtype is None:
        dtype = torch.float32 if target.type == "cpu" else torch.bfloat16
    if dtype not in storage.FLOATS:
        raise TypeError(f"dtype is {dtype!r}; expected torch.bfloat16, float16 or float32")
    folder = storage.locate(model)
    source = open_reader(folder)
    result = architecture.skeleton(folder, source.tensors.blocks())
    result.name_or_path = str(folder)
    for group in source.groups(result):
        _install(result, group, dtype, simulate)
        result.save_pretrained = _refuse_saving
    _fill(result, source, dtype)
    source.tensors.expect_all_read()
    if (path := folder / "generation_config.json").exists():
        result.generation_config = transformers.GenerationConfig.from_dict(read_json_object(path))
    take_over_transformers(result)
    return result.to(target).eval()
