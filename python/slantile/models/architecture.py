"""The transformers model of a folder, without weights."""

import json
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers

from slantile._architectures import Model, describe, read_fields
from slantile.torch.layers import OLDEST_TRANSFORMERS, has_recent_transformers

# These choose the code that runs a model, or the form of its results, and not their values.
_DROPPED_FIELDS = (
    "quantization_config", "auto_map", "attn_implementation", "_attn_implementation",
    "experts_implementation", "return_dict", "use_cache", "output_attentions",
    "output_hidden_states", "output_router_logits",
)  # fmt: skip


def check_transformers() -> None:
    """An older one would misread some configs, with no error."""
    if not has_recent_transformers():
        raise ValueError(
            f"transformers is {transformers.__version__}; expected "
            f"{'.'.join(map(str, OLDEST_TRANSFORMERS))} or later: pip install 'slantile[models]'"
        )


def _config(fields: dict[str, Any]) -> Any:
    kept = {key: value for key, value in fields.items() if key not in _DROPPED_FIELDS}
    # AutoConfig applies some of its rules only to a file, such as that of Mistral's layer_types.
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(kept))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = ""
    return config


def check_parameters(model: Any, description: Model) -> None:
    shapes = {name: tuple(p.shape) for name, p in model.named_parameters(remove_duplicate=False)}
    if others := shapes.items() ^ description.parameters().items():
        raise ValueError(
            f"{type(model).__name__} of transformers {transformers.__version__} and the language "
            f"model of config.json differ in {min(others)[0]}"
        )


def make_rotary_embedding(model: Any) -> None:
    """Its frequencies are in no checkpoint, and have no values in a model on the meta device."""
    model.model.rotary_emb = type(model.model.rotary_emb)(config=model.config)


def skeleton(folder: Path) -> Any:
    """The folder's transformers model in float32, with no memory for its parameters."""
    check_transformers()
    path = folder / "config.json"
    fields = read_fields(path)
    description = describe(fields, path)
    try:
        config = _config(fields)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation="sdpa"
            )
        make_rotary_embedding(model)
    except Exception as error:  # transformers rejects a bad field with many kinds of exception.
        raise ValueError(f"{path} does not describe a model: {error!r}") from None
    check_parameters(model, description)
    return model.eval().requires_grad_(False)
