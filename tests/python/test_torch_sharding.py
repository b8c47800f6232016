"""Which models shard_llama accepts. That takes no messages, so one process plays rank 0 of 2."""

import pytest
from tiny_models import TOKENS, logits, torch, transformers

import slantile as st
from slantile.torch import shard_llama
from slantile.torch.parallel import GatheredLinear

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 260}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 0}
GEMMA_3N = {"vocab_size_per_layer_input": 260, "hidden_size_per_layer_input": 8, "laurel_rank": 4}
GEMMA_3N |= {"layer_types": ["full_attention"] * 2, "num_kv_shared_layers": 0}


@pytest.fixture(autouse=True)
def _two_ranks(monkeypatch):
    monkeypatch.setattr(st.dist, "rank_and_size", lambda group: (0, 2))


def build(kind, dtype=torch.float32, **fields):
    config = transformers.AutoConfig.for_model(kind, **SIZES | fields)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def split_blocks(model):
    return sum(isinstance(module, GatheredLinear) for module in model.modules())


@pytest.mark.parametrize(
    ("kind", "dtype", "device"),
    [
        ("llama", torch.float32, "cpu"),
        ("llama", torch.bfloat16, "meta"),
        ("mistral", torch.float16, "cpu"),
        ("qwen2", torch.bfloat16, "cpu"),
        ("qwen3", torch.float32, "meta"),
        ("gemma3_text", torch.bfloat16, "cpu"),
    ],
)
def test_independent_heads_and_channels_are_split(kind, dtype, device):
    with torch.device(device):
        model = build(kind, dtype, attention_dropout=0.5)
    random_state = torch.get_rng_state()
    assert split_blocks(shard_llama(model)) == 4
    assert all(module.training for module in model.modules())
    assert {parameter.device.type for parameter in model.parameters()} == {device}
    assert torch.equal(torch.get_rng_state(), random_state)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "fields", "message"),
    [
        (
            "gemma3n_text",
            GEMMA_3N | {"activation_sparsity_pattern": [0.0, 0.95], "intermediate_size": 4096},
            r"layers\.1\.mlp cannot be split: it mixes",
        ),
        (
            "gemma3n_text",
            GEMMA_3N | {"activation_sparsity_pattern": [0.0, 0.0], "num_kv_shared_layers": 1},
            "cannot be split",
        ),
        ("stablelm", {}, r"layers\.0\.self_attn cannot be split"),
    ],
    ids=["sparse activation", "shared keys", "counted heads"],
)
def test_other_arithmetic_under_llamas_names_is_refused(kind, fields, message, dtype):
    model = build(kind, dtype, **fields).eval()
    before = logits(model, TOKENS[:1, :4])
    with pytest.raises(ValueError, match=message):
        shard_llama(model)
    assert torch.equal(logits(model, TOKENS[:1, :4]), before)


class Mlp(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = (torch.nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, activation):
        return self.down_proj(activation(self.gate_proj(x)) * self.up_proj(x))


def test_a_block_with_more_arguments_needs_an_example():
    x = torch.ones(2, 8)
    with pytest.raises(ValueError, match="example_inputs"):
        shard_llama(Mlp())
    with pytest.raises(ValueError, match="mixes"):
        shard_llama(Mlp(), example_inputs={"x": x, "activation": torch.nn.Softmax(-1)})
    assert split_blocks(shard_llama(Mlp(), example_inputs={"x": x, "activation": torch.relu})) == 1
