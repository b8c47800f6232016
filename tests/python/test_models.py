"""Quantising, saving and loading."""

import contextlib
import copy
import json
import os
import shutil
import weakref

import pytest
from tiny_models import (
    TEXT,
    TOKENS,
    build,
    decoded,
    distance,
    edit_json,
    logits,
    quantize,
    save,
    tensors_of,
    torch,
    typical_distance,
)

import slantile as st
from slantile import _core, llm, models
from slantile._architectures import ARCHITECTURES
from slantile.cli import model_common
from slantile.models import calibration, loading, text

safetensors = pytest.importorskip("safetensors.torch")
FULL = bool(os.environ.get("SLANTILE_TEST_FULL"))


@pytest.fixture
def damaged(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


FIELDS = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": {"sliding_window": 16},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 16},
    "granitemoe": {"tie_word_embeddings": True},
    "qwen3_moe": {"mlp_only_layers": [0]},
}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_each_architecture_stays_close_in_each_scheme(kind, tmp_path):
    original = build(kind, **FIELDS.get(kind, {}))
    source, exact = save(original, tmp_path / "source"), logits(original)
    for scheme, most in {"w8a8": 0.03, "w4a8": 0.15, "w4a4": 0.2, "mxfp4": 0.2}.items():
        output = quantize(source, tmp_path / scheme, scheme=scheme, samples=32)
        model = models.load(output)
        assert type(model) is type(original)
        assert all(p.ndim == 1 or len(p) == 5 for p in model.parameters())  # norms and routers
        assert typical_distance(logits(model), exact) < most, scheme
        assert typical_distance(decoded(llm.load(output, "float32")), logits(model)) < 1e-4


@pytest.mark.parametrize(
    ("kind", "scheme"), [("llama", "w4a8"), ("mixtral", "w4a4"), ("qwen2", "mxfp4")]
)
def test_calibration_beats_plain_rounding_and_simulation_agrees(kind, scheme, tmp_path):
    original = build(kind)
    # Calibration gains by outliers. With the usual mild ones, its gain in w4a8 is near the noise.
    for name, parameter in original.named_parameters():
        if "norm" in name:
            parameter.copy_((2 * parameter**2).bfloat16())
    source = save(original, tmp_path / "source")
    plain = {"transform": "none", "rounding": "nearest"}
    fitted, rounded = (
        logits(models.load(quantize(source, tmp_path / name, scheme=scheme, samples=64, **options)))
        for name, options in (("fitted", {}), ("plain", plain))
    )
    error = typical_distance(fitted, logits(original))
    assert error < 0.8 * typical_distance(rounded, logits(original))
    simulated = logits(models.load(tmp_path / "fitted", simulate=True))
    assert typical_distance(simulated, fitted) < 0.1 * error


def test_an_expert_that_calibration_never_reaches_is_as_good_as_the_others(tmp_path):
    original = build("mixtral", num_hidden_layers=1, num_experts_per_tok=2)
    # Every token has a large first channel, and the router holds that against expert 0.
    original.model.embed_tokens.weight[:, 0] = 4
    block = original.model.layers[0]
    block.post_attention_layernorm.weight[0] = 1
    block.mlp.gate.weight[0, 0] = -64
    routed = []
    block.mlp.experts.register_forward_pre_hook(lambda _, args: routed.append(args))
    source = save(original, tmp_path / "source")
    logits(original, text.sequences(TEXT, source, models.load_tokenizer(source), 8, 32))
    ((rows, chosen, _),) = routed
    assert chosen.unique().tolist() == [1, 2, 3, 4]

    quantised = models.load(quantize(source, tmp_path / "out", bits=4)).model.layers[0]
    scale = quantised.post_attention_layernorm.weight / block.post_attention_layernorm.weight
    errors = []
    for expert in range(5):
        routing = torch.full((len(rows), 1), expert), torch.ones(len(rows), 1)
        result = quantised.mlp.experts(rows * scale, *routing)
        errors.append(distance(result, block.mlp.experts(rows, *routing)))
    assert errors[0] < 1.3 * max(errors[1:]) < 0.2


def test_more_bits_give_a_larger_and_closer_model(source, tmp_path):
    outputs = [quantize(source, tmp_path / str(bits), bits=bits) for bits in (4, 5.5, 7)]
    sizes = [sum(map(len, tensors_of(output).values())) for output in outputs]
    errors = [distance(logits(models.load(output)), logits(build())) for output in outputs]
    assert sizes[0] < sizes[1] < sizes[2]
    assert errors[0] > errors[1] > errors[2]


def test_memory_holds_one_block_at_a_time(tmp_path, monkeypatch):
    alive, counts, read = weakref.WeakSet(), [], calibration.Block

    def counted(*args):
        counts.append(len(alive))
        alive.add(block := read(*args))
        return block

    monkeypatch.setattr(calibration, "Block", counted)
    quantize(save(build("granitemoe", num_hidden_layers=4), tmp_path / "source"), tmp_path / "out")
    assert counts == [0] * 3 * 4  # Each block is read on the way there, back and there again.


def test_the_loaded_model_is_the_one_that_calibration_measured(source, finished):
    tokens = text.sequences(TEXT, source / "text", models.load_tokenizer(source), 8, 32)
    exact, got = (
        model(tokens, output_hidden_states=True).hidden_states[1]
        for model in (build(), models.load(finished))
    )
    error = ((got - exact).square().sum(-1) / exact.square().sum(-1)).sqrt().mean()
    recorded = json.loads((finished / "slantile.json").read_text())["about"]["errors"][0]
    assert float(error) == pytest.approx(recorded, rel=2e-3)


def test_a_shared_input_is_transformed_once(finished, monkeypatch):
    model, calls, flat_quant = models.load(finished), [], _core.flat_quant
    monkeypatch.setattr(_core, "flat_quant", lambda *a, **k: calls.append(1) or flat_quant(*a, **k))
    shared = logits(model)
    assert len(calls) == 2 * 4 + 1
    for module in model.modules():
        module._forward_pre_hooks.clear()
    assert torch.equal(logits(model), shared)
    assert len(calls) == 2 * 4 + 2 * 7 + 2


def halve(_, args, *output):
    args[0].data.mul_(0.5)


def wrap(mlp):
    mlp.gate_proj = torch.nn.Sequential(torch.nn.ReLU(inplace=True), mlp.gate_proj)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "edit",
    [
        lambda mlp: mlp.gate_proj.register_forward_pre_hook(halve),
        lambda mlp: mlp.gate_proj.register_forward_hook(halve),
        lambda mlp: mlp.register_forward_pre_hook(halve),
        lambda mlp: torch.nn.modules.module.register_module_forward_pre_hook(halve),
        wrap,
    ],
    ids=["before a layer", "after a layer", "on the parent", "global", "wrapper"],
)
def test_editing_a_shared_input_in_place_takes_effect(finished, edit, mode):
    mlp, x = models.load(finished).model.layers[0].mlp, torch.randn(5, 48)
    unedited, (sharing,) = mlp(x), mlp._forward_pre_hooks
    with edit(mlp) or contextlib.nullcontext(), mode():
        edited = mlp(x.clone())
        del mlp._forward_pre_hooks[sharing]
        assert torch.equal(edited, mlp(x.clone()))
    assert not torch.equal(edited, unedited)


def test_a_loaded_model_copies_compiles_and_runs_in_16_bits(finished, tmp_path):
    model = models.load(finished)
    expected = logits(model)
    assert torch.equal(logits(copy.deepcopy(model)), expected)
    assert distance(model(TOKENS).logits, expected) < 1e-6  # with gradients enabled
    assert distance(logits(models.load(finished, dtype=torch.bfloat16)), expected) < 0.05
    mlp, x = model.model.layers[0].mlp, torch.randn(5, 48)
    assert torch.equal(torch.compile(mlp, backend="eager", fullgraph=True)(x), mlp(x))
    with pytest.raises(ValueError, match="copy its folder"):
        model.save_pretrained(tmp_path)


def test_shards_types_and_windows_text_change_nothing(finished, tmp_path):
    source = save(build(), tmp_path / "source", torch.float32, max_shard_size="40KB")
    assert len(list(source.glob("model-*.safetensors"))) > 2
    (source / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-8-sig"))
    output = quantize(source, tmp_path / "out")
    assert (
        tensors_of(output)["block-001.safetensors"] == tensors_of(finished)["block-001.safetensors"]
    )
    assert torch.equal(logits(models.load(output)), logits(models.load(finished)))


def test_without_text_the_model_writes_its_own_repeatably(source, tmp_path):
    seen, settings = [], models.Settings(samples=3, length=16, steps=1)
    with torch.inference_mode(), torch.autocast("cpu"):
        about = models.quantize(source, tmp_path / "a", settings, report=seen.append)
    models.quantize(source, tmp_path / "b", settings)
    assert about["tokens"] == 48
    assert seen[0].phase == "sampling"
    assert tensors_of(tmp_path / "a") == tensors_of(tmp_path / "b")


def test_sampled_tokens_follow_the_models_distribution(source):
    starts, generator = torch.full((3000, 1), 7), torch.Generator().manual_seed(0)
    tokens = text.sample(source, starts, 3, generator, lambda _: None)
    logs = logits(build(), tokens[:, :2]).log_softmax(2)
    surprise = -logs.gather(2, tokens[:, 1:, None]).mean((0, 2))
    torch.testing.assert_close(surprise, -(logs.exp() * logs).sum(2).mean(0), atol=0.04, rtol=0)


def test_zero_layers_and_tokens_stay_finite(tmp_path):
    original = build()
    original.model.embed_tokens.weight[::3] = 0
    for name in ("self_attn.o_proj", "mlp.down_proj"):
        original.model.layers[0].get_submodule(name).weight.zero_()
    original.model.layers[1].input_layernorm.weight[:5] = 0
    model = models.load(quantize(save(original, tmp_path / "source"), tmp_path / "out"))
    assert distance(logits(model), logits(original)) < 0.2


def test_every_chat_template_is_kept(source, tmp_path):
    source, output = shutil.copytree(source, tmp_path / "source"), tmp_path / "out"
    (source / "chat_template.jinja").write_text("plain")
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools[0].name }}")
    for force in (False, True):
        tokenizer = models.load_tokenizer(quantize(source, output, force=force))
        chat = [{"role": "user", "content": "Hi"}]
        assert tokenizer.apply_chat_template(chat, [{"name": "add"}], tokenize=False) == "add"
    (output / "additional_chat_templates" / "mine.jinja").touch()
    with pytest.raises(ValueError, match=r"holds additional_chat_templates/mine\.jinja"):
        quantize(source, output, force=True)


def test_a_gpu_is_used_only_when_asked(finished, monkeypatch):
    info = st.info() | {"cuda": True}
    monkeypatch.setattr(st, "info", lambda: info)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    assert loading.choose_device("cuda").type == "cuda"
    assert loading.choose_device(None).type == "cpu"
    assert models.load(finished).device.type == "cpu"
    assert isinstance(model_common.load(finished, None, None), llm.Model)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("slantile.json", lambda m: m.update(version=3), "version 3, .* upgrade slantile"),
        ("slantile.json", lambda m: m.update(format="gguf"), "format 'gguf'"),
        ("slantile.json", lambda m: m.pop("groups"), "groups is None"),
        ("slantile.json", lambda m: m["groups"].pop(), r"no tensor .*down_proj\.weight"),
        ("slantile.json", lambda m: m["files"].update({"../x": {}}), "in its own folder"),
        ("slantile.json", lambda m: m["groups"][0].update(activations="fp8"), "'fp8'"),
        ("slantile.json", lambda m: m["groups"][0].update(clip_ratio=2), "lm_head: clip_ratio"),
        ("slantile.json", lambda m: m["groups"][0].update(dst_max=10**400), "dst_max is 1000"),
        (
            "slantile.json",
            lambda m: m["groups"][0]["layers"].extend(m["groups"][1]["layers"]),
            "do not share an input",
        ),
        ("config.json", lambda c: c.update(intermediate_size=80), "sizes multiply to 80"),
        ("config.json", lambda c: c.update(num_hidden_layers=3), "are of 2 blocks"),
        ("config.json", lambda c: c.update(num_hidden_layers=10**9), "expected at most 4096"),
        ("config.json", lambda c: c.update(hidden_size="wide"), "does not describe a model"),
        ("config.json", lambda c: c.update(model_type="gpt2"), "'gpt2' is not supported"),
    ],
)
def test_a_mismatched_checkpoint_is_refused(damaged, file, change, message):
    edit_json(damaged / file, change)
    with pytest.raises(ValueError, match=message):
        models.load(damaged)


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("block-001.safetensors", lambda data: data[:-1], "cut short"),
        (
            "outer.safetensors",
            lambda data: data[:-1] + bytes([data[-1] ^ 1]),
            "damaged or from another",
        ),
        ("slantile.json", lambda data: data[:200], "not valid JSON"),
    ],
)
def test_a_damaged_file_is_named(damaged, file, change, message):
    (damaged / file).write_bytes(change((damaged / file).read_bytes()))
    with pytest.raises(ValueError, match=f"{file} is {message}"):
        models.load(damaged)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.update({"model.norm.bias": torch.ones(48)}), "config.json has no place"),
        (lambda t: t.pop("model.layers.1.mlp.up_proj.weight"), "has no tensor"),
        (lambda t: t["model.layers.0.mlp.up_proj.weight"][0].fill_(torch.nan), "holds NaN or Inf"),
    ],
)
def test_a_broken_source_is_refused(source, tmp_path, change, message):
    path = shutil.copytree(source, tmp_path / "source") / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in safetensors.load_file(path).items()}
    change(tensors)
    safetensors.save_file(tensors, path)
    with pytest.raises(ValueError, match=message):
        quantize(path.parent, tmp_path / "out")
    assert [entry.name for entry in tmp_path.iterdir()] == ["source"]


def test_sequences_are_spread_over_the_text_and_special_tokens_stay_text(source):
    tokenizer = models.load_tokenizer(source)
    long = "".join(letter * 5000 for letter in "abcd")
    rows = text.sequences(long, source, tokenizer, 4, 16)
    assert [tokenizer.decode(row) for row in rows] == [letter * 16 for letter in "abcd"]
    rows = text.sequences("<end>" * 4, source, tokenizer, 4, 32)
    assert rows.shape == (1, 20)
