"""Loads a checkpoint of any kind as a transformers model that runs on slantile's kernels."""

import functools
import os
from pathlib import Path
from typing import Any, NoReturn

import torch
import transformers
from torch import Tensor, nn

import slantile as st
from slantile import _core, _folders
from slantile._architectures import EMBEDDING, HEAD
from slantile._files import read_json_object
from slantile._formats import FORMATS
from slantile.models import adapters, architecture, reader, storage
from slantile.models.layers import (
    NarrowEmbedding,
    NarrowLinear,
    QuantizedExperts,
    QuantizedLayer,
    SimulatedExperts,
    SimulatedLinear,
)
from slantile.torch.layers import take_over_transformers
from slantile.torch.quant_embedding import QuantEmbedding, untransformed
from slantile.torch.quant_experts import QuantExperts
from slantile.torch.quant_linear import FlatQuantLinear, SharedInput

_EMBEDDING, _HEAD = f"{EMBEDDING}.weight", f"{HEAD}.weight"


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


def open_reader(folder: Path) -> reader.Reader:
    return reader.Reader(_folders.open_reader(folder))


def _module(
    layer: QuantizedLayer | QuantizedExperts, dtype: torch.dtype, simulate: bool, on_gpu: bool
) -> nn.Module:
    module = layer.module(dtype)
    # CUDA has kernels only for dense 4-bit layers, so a GPU holds the others dequantised.
    is_experts = isinstance(layer, QuantizedExperts)
    if not (simulate or (on_gpu and (is_experts or FORMATS[module.weight_format].bits > 4))):
        return module
    wide = torch.float32 if simulate else dtype
    if isinstance(layer, QuantizedExperts):
        return SimulatedExperts(layer, wide)
    return SimulatedLinear(layer, wide)


def _share_input(model: Any, modules: dict[str, nn.Module]) -> None:
    readers = [module for module in modules.values() if isinstance(module, FlatQuantLinear)]
    if len(readers) > 1:
        for module in readers:
            module.p1, module.p2 = readers[0].p1, readers[0].p2
        parent = model.get_submodule(next(iter(modules)).rpartition(".")[0])
        parent.register_forward_pre_hook(SharedInput(readers), with_kwargs=True)


def _install_layers(
    model: Any, source: reader.Reader, dtype: torch.dtype, simulate: bool, on_gpu: bool
) -> None:
    projections: dict[str, dict[str, nn.Module]] = {}
    for group in source.groups():
        modules = {}
        for name, layer in group.items():
            try:
                modules[name] = _module(layer, dtype, simulate, on_gpu)
            except (TypeError, ValueError) as error:
                raise ValueError(f"{source.folder}: {name}: {error}") from None
            if isinstance(layer, QuantizedExperts):
                owner, _, projection = name.rpartition(".")
                projections.setdefault(owner, {})[projection] = modules[name]
            else:
                model.set_submodule(name, modules[name])
        _share_input(model, modules)
    for owner, pair in projections.items():
        if len(pair) != 2:
            raise ValueError(f"{source.folder} quantises only one projection of {owner}")
        model.set_submodule(owner, QuantExperts(**pair, act_fn=model.get_submodule(owner).act_fn))


def _dequantised(table: QuantEmbedding) -> nn.Module:
    ids = torch.arange(table.num_embeddings).split(4096)
    rows = torch.cat([table(some) for some in ids])
    embedding: nn.Module = nn.Embedding.from_pretrained(rows)
    return embedding


def _install_table(model: Any, source: reader.Reader, dtype: torch.dtype, on_gpu: bool) -> None:
    if (table := source.table()) is not None:
        module = table.module(dtype)
        head = model.get_submodule(HEAD)
        # With the same buffers, and not only the same memory, copies of the model stay tied.
        address = module.weight_codes.data_ptr()
        if isinstance(head, FlatQuantLinear) and head.weight_codes.data_ptr() == address:
            module.weight_codes, module.weight_scales = head.weight_codes, head.weight_scales
        model.set_submodule(EMBEDDING, _dequantised(module) if on_gpu else module)


def _untie(model: Any) -> None:
    """Stops transformers from tying the head again: a quantised table is no `weight` to assign."""
    model.config.tie_word_embeddings = False
    model.all_tied_weights_keys = {}


def _resize_token_embeddings(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Dequantises the embedding and the head, because transformers resizes only float tables."""
    table, head = model.get_submodule(EMBEDDING), model.get_submodule(HEAD)
    if isinstance(table, QuantEmbedding):
        model.set_submodule(EMBEDDING, _dequantised(table))
    if isinstance(head, FlatQuantLinear | SimulatedLinear):
        folded = head.weight if isinstance(head.weight, Tensor) else _core.dequantize(head.weight)
        assert head.p2 is not None
        weight = untransformed(folded.float(), head.p1, head.p2).to(model.dtype)
        plain = NarrowLinear(weight.shape[1], len(weight), bias=False, device="meta")
        plain.weight = nn.Parameter(weight, requires_grad=False)
        model.set_submodule(HEAD, plain)
    return type(model).resize_token_embeddings(model, *args, **kwargs)


def head_is_tied(model: Any, source: reader.Reader) -> bool:
    """Whether lm_head is the embedding. It is not if the files hold two tables that differ."""
    if not model.config.tie_word_embeddings or type(model.lm_head) is not nn.Linear:
        return False
    shape = model.lm_head.weight.shape
    return _HEAD not in source.tensors or torch.equal(
        source.parameter(_HEAD, shape, False), source.parameter(_EMBEDDING, shape, False)
    )


def _install_floats(model: Any, source: reader.Reader, dtype: torch.dtype, on_gpu: bool) -> None:
    """Gives every empty parameter its value. Large ones keep a narrower stored type."""
    has_floats = type(model.model.embed_tokens) is nn.Embedding
    is_empty = has_floats and model.model.embed_tokens.weight.is_meta
    tied = is_empty and head_is_tied(model, source)
    for name, empty in list(model.named_parameters(remove_duplicate=False)):
        if name == _HEAD and tied:
            model.lm_head.weight = model.model.embed_tokens.weight
        elif empty.is_meta:
            path, _, attribute = name.rpartition(".")
            owner, value = model.get_submodule(path), source.parameter(name, empty.shape, False)
            is_matrix = value.ndim == 2 and isinstance(owner, nn.Linear | nn.Embedding)
            if dtype != torch.float32 or not (is_matrix or (value.ndim == 3 and not on_gpu)):
                value = value.to(dtype)
            setattr(owner, attribute, nn.Parameter(value, requires_grad=False))
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = NarrowLinear
    if has_floats:
        model.model.embed_tokens.__class__ = NarrowEmbedding
        like = torch.empty(0, dtype=dtype)
        model.model.embed_tokens.register_buffer("like", like, persistent=False)


def _refuse_saving(*args: object, **kwargs: object) -> NoReturn:
    raise ValueError("transformers could not load this model again; copy its folder instead")


def fill(
    model: Any,
    source: reader.Reader,
    device: torch.device,
    dtype: torch.dtype,
    simulate: bool = False,
) -> None:
    """Gives a transformers model, whose parameters are empty, the contents of a checkpoint."""
    if dtype not in storage.FLOATS:
        raise TypeError(f"dtype is {dtype!r}; expected torch.bfloat16, float16 or float32")
    on_gpu = device.type != "cpu"
    _install_layers(model, source, dtype, simulate, on_gpu)
    _install_table(model, source, dtype, on_gpu)
    if type(model.lm_head) is not nn.Linear or source.table() is not None:
        _untie(model)
        model.resize_token_embeddings = functools.partial(_resize_token_embeddings, model)
    if _folders.is_quantized(source.folder):
        model.save_pretrained = _refuse_saving
    _install_floats(model, source, dtype, on_gpu)
    source.tensors.expect_all_read()
    adapters.make_adaptable(model, source, dtype)
    take_over_transformers(model)
    model.to(device).eval()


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
    folder = _folders.locate(model)
    source = open_reader(folder)
    result = architecture.skeleton(folder)
    result.name_or_path = str(folder)
    if (path := folder / "generation_config.json").exists():
        fields = read_json_object(path) | {"use_cache": True}
        try:
            result.generation_config = transformers.GenerationConfig.from_dict(fields)
        except Exception as error:  # transformers rejects a bad field with many kinds of exception.
            raise ValueError(f"{path} cannot be used: {error!r}") from None
    fill(result, source, target, dtype, simulate)
    return result
