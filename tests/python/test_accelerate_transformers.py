"""What `accelerate` recognises in a transformers model, and what must go on working afterwards."""

import copy
import functools
import gc
import io
import sys
import weakref

import pytest
from architectures import build, outputs, padded, tokens, torch, transformers
from support import run_python
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import slantile as st
from slantile.torch import accelerate, coverage
from slantile.torch.hf import masks

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

IDS = tokens(2, 9)
BATCH = padded([tokens(9), tokens(4, seed=1)], "left")
VALID = BATCH["attention_mask"] == 1
assert_close = functools.partial(torch.testing.assert_close, rtol=1e-4, atol=1e-4)


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


def pair(kind="llama", **fields):
    stock = build(kind, **fields)
    return accelerate(copy.deepcopy(stock)), stock


def assert_agree(model, stock, **inputs):
    assert_close(*(outputs(m, **inputs or {"input_ids": IDS}) for m in (model, stock)))


# Recognition


class LlamaRMSNorm(nn.Module):
    """It has the name and the attributes of a norm that is known, and computes `formula`."""

    def __init__(self, formula):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(48))
        self.variance_epsilon, self.formula = 1e-3, formula

    def forward(self, x):
        return self.formula(self, x)


def unit(norm, x):
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + norm.variance_epsilon)


def keeps_its_input(norm, x):
    norm.last = x
    return unit(norm, x) * norm.weight


KNOWN = {
    "plain": lambda n, x: (
        x / (x * x).mean(-1, keepdim=True).add(n.variance_epsilon).sqrt() * n.weight
    ),
    "offset": lambda n, x: unit(n, x) * (1 + n.weight),
    "centred": lambda n, x: unit(n, x - x.mean(-1, keepdim=True)) * n.weight,
    "quick_gelu": lambda n, x: x * torch.sigmoid(1.702 * x),
}
UNKNOWN = {
    "eps outside": lambda n, x: (
        x / (x.pow(2).mean(-1, True).sqrt() + n.variance_epsilon) * n.weight
    ),
    "far clamp": lambda n, x: unit(n, x.clamp(-50, 50)) * n.weight,
    "far branch": lambda n, x: unit(n, x) * n.weight * (2 if x.max() > 50 else 1),
    "in training": lambda n, x: unit(n, x) * n.weight * (2 if n.training else 1),
    "detached": lambda n, x: unit(n, x.detach()) * n.weight,
    "stateful": keeps_its_input,
}


@pytest.mark.parametrize("name", KNOWN | UNKNOWN)
def test_a_module_is_recognised_by_what_it_computes(name):
    model, x = build("llama"), torch.randn(2, 3, 48) * 100
    norm = model.model.norm = LlamaRMSNorm((KNOWN | UNKNOWN)[name])
    if name == "quick_gelu":
        del norm.weight
    expected, random_state = norm(x), torch.get_rng_state()
    norm.register_forward_hook(lambda *_: calls.append(1))
    calls = []
    accelerate(model)
    assert not calls
    assert torch.equal(torch.get_rng_state(), random_state)
    assert (type(norm) is LlamaRMSNorm) == (name in UNKNOWN)
    assert bool(coverage(model, IDS).left) == (name in UNKNOWN)
    assert_close(norm(x), expected)


@pytest.mark.parametrize(
    ("name", "function"),
    [("gelu", "gelu"), ("gelu_python", "gelu"), ("gelu_new", "gelu_tanh"), ("swish", "silu")],
)
def test_activations(name, function):
    model, x = accelerate(build("llama", hidden_act=name)), torch.randn(99) * 3
    assert torch.equal(model.model.layers[0].mlp.act_fn(x), st.activate(x, function))


@pytest.mark.parametrize("kind", ["llama", "gemma", "bert"])
def test_norms_in_float32_keep_the_stock_type_of_result(kind):
    model, stock = pair(kind)
    name = next(name for name, _ in stock.named_modules() if "norm" in name.lower())
    x = torch.randn(3, 48).bfloat16()
    assert_close(model.get_submodule(name)(x), stock.get_submodule(name)(x), rtol=0.02, atol=0.02)


def test_results_keep_the_layout_of_the_input():
    model, stock = pair()
    x = torch.randn(2, 3, 5, 48).transpose(1, 2)
    for name in ("model.norm", "model.layers.0.mlp.act_fn"):
        assert_close(*(m.get_submodule(name)(x) for m in (model, stock)), check_stride=True)


def test_the_callers_modes_do_not_hinder_recognition():
    model = build("gemma2")
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        accelerate(model)
    assert not coverage(model, IDS).left


def test_code_that_branches_on_the_name_of_the_attention_keeps_its_path():
    """MiniMax M3's indexer, for one, selects keys only for sdpa and eager."""

    class Branching(nn.Module):
        def forward(self, x):
            return x if self.config._attn_implementation in ("eager", "sdpa") else -x

    stock = build("llama")
    stock.model.norm = type("Derived", (Branching,), {})()
    stock.model.norm.config = stock.config
    assert_agree(accelerate(copy.deepcopy(stock)), stock)


def test_later_edits_take_effect():
    model, stock = pair()
    for each in (model, stock):
        each.model.norm.variance_epsilon = 0.5
        each.model.norm.weight = nn.Parameter(torch.arange(48.0) / 48)
        each.model.rotary_emb.inv_freq /= 4
    assert_agree(model, stock)
    assert "aten.cos" in coverage(model, IDS).left


LONG = {"original_max_position_embeddings": 16}
SCALINGS = {
    "linear": {"factor": 3.0},
    "llama3": {"factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | LONG,
    "yarn": {"factor": 4.0} | LONG,
    "dynamic": {"factor": 2.0},
    "longrope": {"short_factor": [1.5] * 6, "long_factor": [3.0] * 6, "factor": 4.0} | LONG,
}


@pytest.mark.parametrize("rope_type", SCALINGS)
def test_rope_scalings(rope_type):
    scaling = SCALINGS[rope_type]
    model, stock = pair(rope_scaling={"rope_type": rope_type} | scaling)
    for length in (9, 80, 9):
        assert_agree(model, stock, input_ids=tokens(1, length))
        positions = torch.arange(length)[None]
        frequencies, scale = st.rope_frequencies(
            12, rope_type=rope_type, max_position_embeddings=64, seq_len=length, **scaling
        )
        cos, _ = st.rope_table(positions, torch.from_numpy(frequencies), scale)
        assert torch.equal(model.model.rotary_emb(cos, positions)[0][..., 6:], cos)
    # Frequencies that follow the longest sequence cannot give the same bits in any batch.
    assert bool(coverage(model, IDS).left) == (rope_type in ("dynamic", "longrope"))


def test_experts_follow_the_documented_formula():
    block = accelerate(build("mixtral")).model.layers[0].mlp
    block.gate.weight[3:] = block.gate.weight[1]  # Experts 1, 3 and 4 tie.
    x = torch.randn(20, 48)
    for token, result in zip(x, block(x[None])[0], strict=True):
        p = st.softmax(st.matmul(token, block.gate.weight.T))
        chosen = sorted(range(5), key=lambda expert: (-p[expert], expert))[:3]
        terms = []
        for expert in chosen:
            gate, up = st.matmul(token, block.experts.gate_up_proj[expert].T).chunk(2)
            y = st.matmul(st.silu(gate, up=up), block.experts.down_proj[expert].T)
            terms.append(y * (p[expert] / (p[chosen[0]] + p[chosen[1]] + p[chosen[2]])))
        assert torch.equal(result, terms[0] + terms[1] + terms[2])


# Masks, and calls that are PyTorch's


@pytest.mark.parametrize("kind", ["llama", "mistral", "gemma2"])
def test_caches_and_chunks_keep_the_bits_and_build_no_square_mask(kind, monkeypatch):
    model = accelerate(build(kind))
    expected = outputs(model, **BATCH)

    def refuse(**_):
        pytest.fail("the stock mask was built")

    for name in ("sdpa", "eager"):
        monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, name, refuse)
    static = transformers.StaticCache(config=model.config, max_cache_len=16)
    for cache in (transformers.DynamicCache(config=model.config), static):
        for start, stop in ((0, 3), (3, 4), (4, 8), (8, 9)):
            chunk = {name: x[:, start:stop] for name, x in BATCH.items()}
            chunk["attention_mask"] = BATCH["attention_mask"][:, :stop]
            result = outputs(model, **chunk, past_key_values=cache)
            valid = VALID[:, start:stop]
            assert torch.equal(result[valid], expected[:, start:stop][valid])


def test_generate_with_a_static_cache():
    model = accelerate(build("mistral"))
    options = {"max_new_tokens": 4, "output_logits": True, "return_dict_in_generate": True}
    runs = [
        model.generate(IDS, **options, cache_implementation=kind).logits
        for kind in (None, "static")
    ]
    assert torch.equal(*map(torch.stack, runs))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_sequences(attention):
    model, ids = accelerate(build("llama", attention=attention)), tokens(1, 9)
    alone = torch.cat([outputs(model, input_ids=part) for part in ids.split([5, 4], 1)], 1)
    positions = torch.tensor([[0, 1, 2, 3, 4, 0, 1, 2, 3]])
    packed = {"input_ids": ids, "position_ids": positions, "use_cache": False}
    assert torch.equal(outputs(model, **packed), alone)
    visible = torch.block_diag(torch.ones(5, 5), torch.ones(4, 4)).tril()[None, None]
    assert torch.equal(outputs(model, **packed, attention_mask=visible.log()), alone)


def test_a_mask_that_other_code_edits_is_the_stock_one():
    def hide_a_key(module, args, kwargs):
        seen.append(kwargs["attention_mask"])
        kwargs["attention_mask"][..., 6] = False

    model, stock = pair()
    seen = []
    for each in (model, stock):
        each.model.layers[1].register_forward_pre_hook(hide_a_key, with_kwargs=True)
    assert_close(*(outputs(m, **BATCH)[VALID] for m in (model, stock)))
    assert isinstance(seen[0], masks.LazyMask)
    assert torch.equal(*seen)


def test_an_additive_bias_goes_to_pytorch():
    model, stock = pair()
    assert_agree(model, stock, input_ids=IDS, attention_mask=torch.randn(2, 4, 9, 9))


def test_dropout_in_training_goes_to_pytorch():
    results = []
    for model in pair(attention_dropout=0.5):
        torch.manual_seed(0)
        results.append(outputs(model.train(), **BATCH)[VALID])
    assert_close(*results)
    assert not torch.allclose(results[1], outputs(model.eval(), **BATCH)[VALID], atol=0.01)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2"])
def test_attention_weights_and_hidden_states(kind):
    options = {"output_attentions": True, "output_hidden_states": True}
    ours, theirs = (model(IDS, **options) for model in pair(kind, attention="eager"))
    assert len(ours.attentions) == 2
    assert_close((ours.attentions, ours.hidden_states), (theirs.attentions, theirs.hidden_states))


def flops(model):
    with FlopCounterMode(display=False) as counter:
        model(**BATCH)
    return torch.tensor(counter.get_total_flops())


def forward_derivative(model):
    x = model.get_input_embeddings()(IDS)
    return torch.func.jvp(lambda x: model(inputs_embeds=x).logits, (x,), (x,))[1]


@pytest.mark.parametrize("use", [flops, forward_derivative, lambda m: m.double()(IDS).logits])
def test_what_slantile_cannot_run_goes_to_pytorch(use):
    assert torch.equal(*map(use, pair("gemma2")))


@pytest.mark.parametrize("kind", ["mixtral", "bert"])
def test_autocast(kind):
    model, stock = pair(kind, **{"num_experts_per_tok": 5} if kind == "mixtral" else {})
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(*(outputs(m, input_ids=IDS) for m in (model, stock)), rtol=0.1, atol=0.1)
        assert not coverage(model, IDS).left


@pytest.mark.parametrize("reentrant", [False, True])
def test_training_with_checkpoints(reentrant):
    both = pair("mixtral", sliding_window=4, output_router_logits=True)
    for model in both:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
        with torch.enable_grad():
            model(IDS, labels=IDS).loss.backward()
    assert_close(*([p.grad for p in model.parameters()] for model in both))


# The model as an object


@pytest.mark.parametrize("kind", ["mixtral", "gemma2"])
def test_copies_and_saved_models(kind, tmp_path):
    model, stock = pair(kind)
    expected = outputs(model, **BATCH)
    assert repr(model) == repr(stock)
    assert torch.equal(outputs(copy.deepcopy(model), **BATCH), expected)
    assert torch.equal(outputs(accelerate(model), **BATCH), expected)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert torch.equal(outputs(torch.load(file, weights_only=False), **BATCH), expected)

    for name, each in (("ours", model), ("stock", stock)):
        each.save_pretrained(tmp_path / name)
    for path in (tmp_path / "stock").iterdir():
        assert path.read_bytes() == (tmp_path / "ours" / path.name).read_bytes()


def test_a_pickle_loads_in_a_new_process(tmp_path):
    model = accelerate(build("mixtral"))
    torch.save((model, BATCH, outputs(model, **BATCH)), tmp_path / "model.pt")
    code = f"""import torch
model, batch, logits = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
print(torch.equal(model(**batch).logits, logits))"""
    assert run_python("-c", code).strip() == "True"


@pytest.mark.parametrize("kind", ["mixtral", "gemma2"])
def test_other_models_stay_stock(kind):
    model = build(kind)
    twin = type(model)(model.config).eval()
    expected, settings = outputs(twin, **BATCH), dict(vars(twin.config))
    descendant = type(twin)(accelerate(model).config).eval()
    descendant.load_state_dict(twin.state_dict())
    assert vars(twin.config) == settings
    for other in (twin, descendant):
        assert torch.equal(outputs(other, **BATCH), expected)
        assert coverage(other, **BATCH).share == 0


def test_a_model_is_freed_without_the_garbage_collector():
    model = accelerate(build("gemma2"))
    outputs(model, **BATCH)
    gc.collect()
    weight = weakref.ref(model.model.norm.weight)
    del model
    assert weight() is None


def test_wrappers_that_keep_the_old_forward():
    """Hooks for offloading wrap each module's `forward` like this."""
    model = build("llama")
    for module in model.modules():
        module._old_forward = module.forward
        module.forward = functools.partial(lambda m, *a, **k: m._old_forward(*a, **k), module)
    report = coverage(accelerate(model), IDS)
    assert (report.share, report.left) == (1, {})


@pytest.mark.parametrize("kind", ["mixtral", "gpt2"])
def test_compile(kind):
    model = accelerate(build(kind, num_hidden_layers=1))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    with torch.enable_grad():
        results = [outputs(each, **BATCH, use_cache=False)[VALID] for each in (compiled, model)]
        gradients = [torch.autograd.grad(x.square().sum(), model.parameters()) for x in results]
    assert torch.equal(*results)
    assert_close(*gradients)


def test_compile_one_layer():
    model = accelerate(build("mistral", num_hidden_layers=1))
    batches = [BATCH, padded([tokens(3), tokens(9, seed=2)], "left")]
    expected = [outputs(model, **batch, use_cache=False) for batch in batches]
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    for batch, logits in zip(batches, expected, strict=True):
        assert torch.equal(outputs(model, **batch, use_cache=False), logits)


def test_compile_one_layer_that_needs_the_stock_mask():
    model, stock = pair("t5", num_hidden_layers=1, num_decoder_layers=1)
    model.encoder.block[0].compile(backend="aot_eager", fullgraph=True)
    for length in (4, 6):
        assert_agree(model, stock, **padded([tokens(9), tokens(length)], "right"))


def test_export():
    model, inputs = accelerate(build("mixtral", num_hidden_layers=1)), BATCH | {"use_cache": False}
    program = torch.export.export(model, (), inputs)
    for name in ("attention", "rms_norm", "rope", "rope_table", "softmax", "grouped_matmul"):
        assert f"slantile.{name}." in str(program.graph)
    assert torch.equal(program.module()(**inputs).logits, outputs(model, **inputs))


# coverage


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_coverage_counts_and_names(mode):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Sequential(nn.Linear(8, 6), nn.Softplus(), nn.ReLU())
            self.register_buffer("table", torch.ones(6, 2), persistent=False)

        def forward(self, x, factor):
            return self.body(x * factor + 1) @ self.table

    model = accelerate(Network())
    with mode():
        report = coverage(model, torch.ones(5, 8), factor=2)
    assert (report.ours, report.total, report.share) == (240, 300, 0.8)
    assert report.left == {
        "aten.softplus": ("body.1",),
        "buffer table": ("Network",),
        "aten.mm": ("Network",),
    }
    assert str(report).splitlines()[:3] == [
        "80.0% of 300 multiply-adds ran on slantile.",
        "Left to PyTorch  Modules",
        "aten.softplus    body.1",
    ]
    with pytest.raises(TypeError, match="factor"):
        coverage(model, torch.ones(5, 8))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


def test_coverage_counts_the_same_work_before_and_after():
    ours, theirs = (coverage(model, IDS) for model in pair("mixtral"))
    assert ours.total == pytest.approx(theirs.total, rel=0.01)
    assert {"aten.mm", "aten.topk", "aten.rsqrt", "aten.silu"} <= theirs.left.keys()


def test_a_model_with_disk_offload(tmp_path):
    pytest.importorskip("accelerate")
    stock = build("llama")
    stock.save_pretrained(tmp_path / "model")
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm"), "cpu")
    places |= {"model.layers": "disk", "lm_head": "disk"}
    model = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map=places, offload_folder=tmp_path / "offload"
    )
    assert model.model.layers[0].mlp.up_proj.weight.is_meta
    report = coverage(accelerate(model), IDS)
    assert (report.share, report.left) == (1, {})
    assert torch.equal(outputs(model, input_ids=IDS), outputs(accelerate(stock), input_ids=IDS))


def test_an_old_transformers_keeps_all_but_its_linear_layers(monkeypatch):
    model = build("llama")
    monkeypatch.setattr(sys.modules["transformers"], "__version__", "4.56.0")
    report = coverage(accelerate(model), IDS)
    assert 0.5 < report.share < 1
    assert report.left
