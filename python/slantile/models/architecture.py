"""The models that can be quantised, and the sites in a block where an input is transformed."""

from pathlib import Path
from typing import Any

import torch
import transformers

from slantile._files import read_json_object
from slantile._quant import flat_factors

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")

# The linear layers of a block, by the input that they share.
SITES = (
    ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    ("self_attn.o_proj",),
    ("mlp.gate_proj", "mlp.up_proj"),
    ("mlp.down_proj",),
)
QKV, OUT, GATE_UP, DOWN = range(len(SITES))


def block_prefix(index: int) -> str:
    return f"model.layers.{index}."


def read_fields(path: Path) -> dict[str, Any]:
    """The contents of a config.json, if its architecture is supported."""
    fields = read_json_object(path)
    if (kind := fields.get("model_type")) not in MODEL_TYPES:
        raise ValueError(
            f"{path}: the architecture {kind!r} is not supported; expected a model_type of "
            f"{', '.join(MODEL_TYPES)}"
        )
    return fields


def skeleton(folder: Path, stored_blocks: int) -> Any:
    """The folder's transformers model in float32, with no memory for its parameters."""
    path = folder / "config.json"
    fields = read_fields(path)
    if (blocks := fields.get("num_hidden_layers")) != stored_blocks:
        raise ValueError(
            f"{path} has num_hidden_layers {blocks!r}; the tensors are of {stored_blocks} blocks"
        )
    for key in ("quantization_config", "auto_map", "attn_implementation", "_attn_implementation"):
        fields.pop(key, None)
    try:
        config = transformers.AutoConfig.for_model(**fields)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=torch.float32, attn_implementation="sdpa"
            )
        model.model.rotary_emb = type(model.model.rotary_emb)(config=model.config)
    except Exception as error:  # transformers rejects a bad field in many ways
        raise ValueError(f"{path} does not describe a model: {error!r}") from None
    return model.eval().requires_grad_(False)


def factor_sizes(model: Any) -> list[tuple[int, int]]:
    """Of each site's transform. The attention's output is split into heads by their width."""
    config, width = model.config, model.model.layers[0].self_attn.head_dim
    sizes = {}
    for name in ("hidden_size", "intermediate_size"):
        try:
            sizes[name] = flat_factors(getattr(config, name))
        except ValueError as error:
            raise ValueError(f"the model cannot be transformed: its {name[:-4]}{error}") from None
    heads = (config.num_attention_heads, width)
    if max(heads) > 256:
        heads = flat_factors(heads[0] * heads[1])
    return [sizes["hidden_size"], heads, sizes["hidden_size"], sizes["intermediate_size"]]
