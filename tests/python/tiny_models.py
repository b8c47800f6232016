"""Small random language models on disk, with a tokenizer of single bytes."""

import json
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

import tokenizers  # noqa: E402

from slantile import models  # noqa: E402

TEXT = "".join(f"Line {n} says that {n} times {n % 7} is {n * (n % 7)}, café.\n" for n in range(90))
TOKENS = torch.randint(256, (3, 24), generator=torch.Generator().manual_seed(0))
SHORT = {"samples": 8, "length": 32}
MIXTURES = {
    "granitemoe": {"num_local_experts": 5},
    "mixtral": {"num_local_experts": 5},
    "qwen3_moe": {"num_experts": 5, "moe_intermediate_size": 35},
}
MULTIPLIERS = {"embedding_multiplier": 1.5, "attention_multiplier": 0.2}
MULTIPLIERS |= {"residual_multiplier": 0.7, "logits_scaling": 3.0}
# PyTorch's grouped product does not take odd sizes.
STOCK = {"dtype": torch.float32, "experts_implementation": "eager"}


def build(kind="llama", **fields):
    """Its norms have outliers, as trained models do. Sizes are odd, and no multiples of 32."""
    sizes = {"hidden_size": 48, "intermediate_size": 75, "num_hidden_layers": 2, "vocab_size": 260}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 128}
    if kind in MIXTURES:
        sizes |= MIXTURES[kind] | {"num_experts_per_tok": 3}
    if kind.startswith("granite"):
        sizes |= MULTIPLIERS
    config = transformers.AutoConfig.for_model(kind, **sizes | {"head_dim": 12} | fields)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, **STOCK)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name:
                parameter.copy_((torch.randn_like(parameter) * 0.7).exp() / 2)
            else:
                parameter.normal_(std=1.0 if "embed" in name else 0.8 / parameter.shape[-1] ** 0.5)
            parameter.copy_(parameter.bfloat16())
    return model.eval().requires_grad_(False)


def save(model, folder, dtype=torch.bfloat16, **options):
    weights = {name: tensor.to(dtype) for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del weights["lm_head.weight"]
    model.save_pretrained(folder, state_dict=weights, **options)
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    bytewise = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    bytewise.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = tokenizers.decoders.ByteLevel()
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=bytewise, eos_token="<end>")
    wrapped.save_pretrained(folder)
    (Path(folder) / "text").write_text(TEXT, encoding="utf-8")
    return Path(folder)


def quantize(source, output, report=lambda _: None, force=False, **settings):
    settings = models.Settings(**SHORT | settings)
    models.quantize(source, output, settings, text=source / "text", report=report, force=force)
    return output


def logits(model, tokens=TOKENS):
    with torch.no_grad():
        return model(tokens).logits.float()


def decoded(model, tokens=TOKENS):
    """The same from a model of slantile.llm."""
    batch = [(model.new_cache(), row) for row in tokens.tolist()]
    return torch.stack([torch.from_numpy(rows) for rows in model.forward(batch, all_logits=True)])


def distance(result, exact):
    return float((result - exact).norm() / exact.norm())


def typical_distance(result, exact):
    """The median over tokens, since a rounding may send one token to another expert."""
    return float(((result.cpu() - exact).norm(dim=-1) / exact.norm(dim=-1)).median())


def contents(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in Path(folder).rglob("*")}


def tensors_of(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))
