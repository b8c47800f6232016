"""The linear layers of a language model, worked out from its Hugging Face config.json.

An architecture that slantile describes gives its layers exactly. For any other they are inferred
from the names of the config's fields.
"""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slantile import _architectures
from slantile._checkpoint import MANIFEST, Listing, read_manifest
from slantile._files import read_json_object
from slantile.cli import common

_FUSED_QKV = ("phi3", "gpt_neox")
_FUSED_GATE_UP = ("phi3", "glm", "glm4")
# What the output calls each layer of a block's sites.
_LABELS = (("q", "kv", "kv"), ("o",), ("up", "up"), ("down",))


@dataclasses.dataclass(frozen=True)
class Layer:
    name: str
    k: int
    n: int
    b_layout: str = "col"  # nn.Linear stores its weight [N, K]
    experts: int = 0
    experts_per_token: int = 0
    formats: tuple[str, str] | None = None  # of its activations and weights, if it is quantised

    @property
    def is_quantizable(self) -> bool:
        """Whether `--op quant_matmul` applies to the layer."""
        return not self.experts and self.name not in ("lm_head", "router", "shared_gate")


class Config:
    def __init__(self, path: Path) -> None:
        self.path = path / "config.json" if path.is_dir() else path
        fields = read_json_object(self.path)
        text_fields = fields.get("text_config")  # where a multimodal model keeps its language model
        if isinstance(text_fields, dict):
            fields |= {key: value for key, value in text_fields.items() if value is not None}
        self.fields: dict[str, Any] = fields
        self.model_type = self.fields.get("model_type")

    @property
    def dtype(self) -> str | None:
        """The type that the weights were saved in, if slantile multiplies it."""
        name = self.fields.get("dtype") or self.fields.get("torch_dtype")
        return str(name) if name in common.DTYPES else None

    @property
    def has_dense_layers(self) -> bool:
        """Whether some blocks of a mixture-of-experts model have a plain MLP."""
        return (
            bool(self.fields.get("mlp_only_layers"))
            or self.optional("first_k_dense_replace") > 0
            or self.optional("decoder_sparse_step") > 1
        )

    def optional(self, *keys: str) -> int:
        """The first of the keys that holds a size, or 0."""
        for key in keys:
            value = self.fields.get(key)
            if value is None or value == 0:
                continue
            if type(value) is not int or not 0 < value < 2**31:
                raise ValueError(f"{self.path}: {key} is {value!r}; expected a positive integer")
            return value
        return 0

    def required(self, *keys: str) -> int:
        if size := self.optional(*keys):
            return size
        raise ValueError(
            f"{self.path} has no {keys[0]}; expected the config of a Llama-like, GPT-2 or "
            "mixture-of-experts model (for others, give the shapes with --shape)"
        )


def _gpt2_layers(config: Config) -> Iterator[Layer]:
    hidden = config.required("n_embd")
    inner = config.optional("n_inner") or 4 * hidden
    yield Layer("qkv", hidden, 3 * hidden, "row")  # Conv1D stores its weight [K, N]
    yield Layer("o", hidden, hidden, "row")
    yield Layer("up", hidden, inner, "row")
    yield Layer("down", inner, hidden, "row")
    yield Layer("lm_head", hidden, config.required("vocab_size"))


def _latent_attention_layers(config: Config, hidden: int, heads: int) -> Iterator[Layer]:
    """DeepSeek's attention, which projects through low ranks."""
    rotary = config.required("qk_rope_head_dim")
    plain = config.required("qk_nope_head_dim")
    value = config.required("v_head_dim")
    kv_rank = config.required("kv_lora_rank")
    if q_rank := config.optional("q_lora_rank"):
        yield Layer("q_a", hidden, q_rank)
    yield Layer("q", q_rank or hidden, heads * (plain + rotary))
    yield Layer("kv_a", hidden, kv_rank + rotary)
    yield Layer("kv_b", kv_rank, heads * (plain + value))
    yield Layer("o", heads * value, hidden)


def _attention_layers(config: Config, hidden: int) -> Iterator[Layer]:
    heads = config.required("num_attention_heads")
    if config.optional("kv_lora_rank"):
        yield from _latent_attention_layers(config, hidden, heads)
        return
    head_size = config.optional("head_dim") or hidden // heads
    query = heads * head_size
    key = (config.optional("num_key_value_heads") or heads) * head_size
    if config.model_type in _FUSED_QKV:
        yield Layer("qkv", hidden, query + 2 * key)
    else:
        yield Layer("q", hidden, query)
        yield Layer("kv", hidden, key)
    yield Layer("o", query, hidden)


def _mlp_layers(config: Config, prefix: str, hidden: int, inner: int) -> Iterator[Layer]:
    fused = config.model_type in _FUSED_GATE_UP
    yield Layer(f"{prefix}up", hidden, 2 * inner if fused else inner)
    yield Layer(f"{prefix}down", inner, hidden)


def _expert_layers(config: Config, hidden: int, experts: int) -> Iterator[Layer]:
    inner = config.required("moe_intermediate_size", "intermediate_size")
    chosen = config.required("num_experts_per_tok")
    yield Layer("router", hidden, experts)
    for layer in _mlp_layers(config, "expert_", hidden, inner):
        yield dataclasses.replace(layer, experts=experts, experts_per_token=chosen)
    if shared := config.optional("shared_expert_intermediate_size"):
        yield Layer("shared_gate", hidden, 1)
    if shared := shared or config.optional("n_shared_experts") * inner:
        yield from _mlp_layers(config, "shared_", hidden, shared)
    if config.has_dense_layers:
        yield from _mlp_layers(config, "", hidden, config.required("intermediate_size"))


def _described_layers(config: Config) -> Iterator[Layer]:
    model, manifest = (
        _architectures.describe(config.fields, config.path),
        config.path.with_name(MANIFEST),
    )
    groups = (
        Listing(read_manifest(manifest.parent), manifest, model).groups if manifest.exists() else []
    )
    formats = {layer: (g.activations, name) for g in groups for layer, name in g.formats.items()}

    def labelled(label: str, layer: _architectures.Layer, chosen: int = 0) -> Layer:
        sizes = Layer(label, layer.inputs, layer.outputs, formats=formats.get(layer))
        if not layer.experts:
            return sizes
        return dataclasses.replace(
            sizes, name=f"expert_{label}", experts=layer.experts, experts_per_token=chosen
        )

    for block in model.blocks:
        if block.router:
            yield labelled("router", block.router.layer)
        for site, labels in zip(block.sites, _LABELS, strict=True):
            for layer, label in zip(site.layers, labels, strict=False):
                yield labelled(label, layer, block.router.chosen if block.router else 0)
    yield labelled("lm_head", model.head.layers[0])


def linear_layers(config: Config) -> Iterator[Layer]:
    """One of each kind of layer."""
    if isinstance(config.model_type, str) and config.model_type in _architectures.ARCHITECTURES:
        yield from dict.fromkeys(_described_layers(config))
        return
    if config.model_type == "gpt2":
        yield from _gpt2_layers(config)
        return
    hidden = config.required("hidden_size")
    yield from _attention_layers(config, hidden)
    if experts := config.optional("num_local_experts", "num_experts", "n_routed_experts"):
        yield from _expert_layers(config, hidden, experts)
    else:
        yield from _mlp_layers(config, "", hidden, config.required("intermediate_size"))
    yield Layer("lm_head", hidden, config.required("vocab_size"))
