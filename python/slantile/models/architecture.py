"""The transformers model of a folder, without weights."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from slantile._architectures import Model, describe, read_fields


def with_rope_scaling(fields: dict[str, Any]) -> dict[str, Any]:
    """The fields with transformers 5's `rope_parameters` in the spelling that 4 reads as well."""
    rest = {key: value for key, value in fields.items() if key != "rope_parameters"}
    if not (rope := dict(fields.get("rope_scaling") or fields.get("rope_parameters") or {})):
        return rest
    if any(isinstance(value, dict) for value in rope.values()):
        raise ValueError("rope_parameters for each type of layer are not supported")
    rest |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    return rest | {"rope_scaling": {"rope_type": rope.get("type", "default")} | rope}


def _config(fields: dict[str, Any]) -> Any:
    # AutoConfig applies some of its rules only to a file, such as that of Mistral's layer_types.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(with_rope_scaling(fields)))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    has_full_layers = "full_attention" in (fields.get("layer_types") or ())
    if config.model_type == "mistral" and config.sliding_window and has_full_layers:
        raise ValueError("a mistral model with layer_types needs a newer transformers")
    config.name_or_path = ""
    return config


def check_parameters(model: Any, description: Model) -> None:
    shapes = {name: tuple(p.shape) for name, p in model.named_parameters(remove_duplicate=False)}
    if others := shapes.items() ^ description.parameters().items():
        advice = "; a mixture of experts needs a recent transformers 5"
        raise ValueError(
            f"{type(model).__name__} of transformers {transformers.__version__} and the language "
            f"model of config.json differ in {min(others)[0]}"
            f"{advice if any(block.router for block in description.blocks) else ''}"
        )


def make_rotary_embedding(model: Any) -> None:
    """Its frequencies are in no checkpoint, and have no values in a model on the meta device."""
    model.model.rotary_emb = type(model.model.rotary_emb)(config=model.config)


def skeleton(folder: Path) -> Any:
    """The folder's transformers model in float32, with no memory for its parameters."""
    path = folder / "config.json"
    fields = read_fields(path)
    for key in ("quantization_config", "auto_map", "attn_implementation", "_attn_implementation"):
        fields.pop(key, None)
    try:
        config = _config(fields)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation="sdpa"
            )
        make_rotary_embedding(model)
    except Exception as error:  # transformers rejects a bad field with many kinds of exception.
        raise ValueError(f"{path} does not describe a model: {error!r}") from None
    check_parameters(model, describe(fields, path))
    return model.eval().requires_grad_(False)
