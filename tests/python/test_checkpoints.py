"""Version 2 of the checkpoint format, and the ways to load it.

The checkpoints are written here with no calibration, so that the format is tested by itself.
"""

import copy
import json
import shutil
import subprocess
import sys

import pytest
from tiny_checkpoints import MIXED, write
from tiny_models import (
    TOKENS,
    build,
    distance,
    edit_json,
    logits,
    save,
    torch,
    transformers,
    typical_distance,
)

import slantile as st
import slantile.torch
from slantile import models
from slantile._architectures import ARCHITECTURES, EMBEDDING
from slantile.cli import main
from slantile.models import loading


def made(factory, kind, formats):
    folder = factory.mktemp(kind)
    source = save(build(kind, tie_word_embeddings=True), folder / "source")
    return write(source, folder / "out", formats)


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return made(tmp_path_factory, "llama", MIXED)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    return made(tmp_path_factory, "granitemoe", MIXED[:3])


@pytest.fixture(params=["dense", "mixture"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(("kind", "tied"), [(k, i % 3 > 0) for i, k in enumerate(ARCHITECTURES)])
def test_every_architecture_loads_and_is_close_in_8_bits(kind, tied, tmp_path):
    fields = {"attention_bias": True, "mlp_only_layers": [0], "tie_word_embeddings": tied}
    original = build(kind, **fields)
    source = save(original, tmp_path / "source")
    assert distance(logits(models.load(source)), logits(original)) < 1e-5
    model = models.load(write(source, tmp_path / "out"))
    assert typical_distance(logits(model), logits(original)) < 0.03
    matrices = [name for name, p in model.named_parameters() if p.ndim > 1]
    assert all(name.endswith(("gate.weight", "router.weight")) for name in matrices)
    report = slantile.torch.coverage(model, TOKENS)
    assert (report.share, report.left) == (1, {})


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_experts_take_4_bit_activations(mixture, format, tmp_path):
    folder = write(mixture.with_name("source"), tmp_path / "out", [format], format)
    result, simulated = (logits(models.load(folder, simulate=s)) for s in (False, True))
    assert typical_distance(result, simulated) < 1e-4


def test_mixed_formats_equal_their_simulation(either):
    model = models.load(either)
    assert model.model.layers[0].self_attn.k_proj.weight_format == "int8"
    assert typical_distance(logits(model), logits(models.load(either, simulate=True))) < 1e-3


def test_logits_have_the_same_bits_in_any_batch_and_on_any_instruction_set(either):
    model = models.load(either)
    expected, info = logits(model), st.info()
    assert torch.equal(logits(model, TOKENS[1:2, :7]), expected[1:2, :7])
    assert torch.equal(logits(model, TOKENS[2:, :1]), expected[2:, :1])
    try:
        for isa in info["isas"]:
            st.set_isa(isa)
            assert torch.equal(logits(model), expected), isa
    finally:
        st.set_isa(info["isa"])


def test_weights_are_aligned_mapped_and_held_once(either):
    model, file = models.load(either), (either / "outer.safetensors").read_bytes()
    head, entries = model.lm_head.weight_codes, loading.open_reader(either).tensors.entries
    assert model.model.embed_tokens.weight_codes is head
    assert f"{EMBEDDING}.codes" not in entries
    start = head.data_ptr() - entries["lm_head.codes"].start
    for name, codes in model.named_buffers():
        if name.endswith("weight_codes") and codes is not head:
            entry = entries[name.replace("weight_codes", "codes")]
            assert (codes.data_ptr() - start, entry.start % 64) == (entry.start, 0)
    head.zero_()
    assert (either / "outer.safetensors").read_bytes() == file


def test_a_model_copies_and_saves_its_state(either):
    model = models.load(either)
    expected, other = logits(model), copy.deepcopy(model)
    for buffer in other.lm_head.buffers():
        buffer.zero_()
    other.load_state_dict(state := model.state_dict())
    other.tie_weights()
    assert torch.equal(logits(other), expected)
    with pytest.raises(ValueError, match=r"lm_head\.weight_version is 2"):
        other.load_state_dict(state | {"lm_head.weight_version": torch.tensor(2)})
    assert typical_distance(logits(models.load(either, dtype=torch.bfloat16)), expected) < 0.05
    with pytest.raises(RuntimeError, match="no gradient"):
        model(inputs_embeds=torch.randn(1, 3, 48, requires_grad=True)).logits.sum().backward()


def test_the_vocabulary_can_be_resized(dense):
    model = models.load(dense)
    expected = logits(model)
    model.resize_token_embeddings(263)
    assert logits(model, torch.tensor([[262]])).shape == (1, 1, 263)
    assert distance(logits(model)[..., :260], expected) < 0.02


def test_a_gpu_gets_dequantised_what_it_has_no_kernel_for(either):
    """The meta device stands in for one: this checks the choice of modules."""
    source = loading.open_reader(either)
    model = loading.architecture.skeleton(either)
    model.to = lambda device: model
    loading.fill(model, source, torch.device("meta"), torch.float32)
    packed = [module for module in model.modules() if hasattr(module, "weight_codes")]
    assert {(type(m).__name__, m.weight_format) for m in packed} == {("FlatQuantLinear", "int4")}
    assert typical_distance(logits(model), logits(models.load(either))) < 1e-3


def test_from_pretrained_gives_the_model_of_load(either, tmp_path):
    load = transformers.AutoModelForCausalLM.from_pretrained
    model, info = load(either, output_loading_info=True)
    assert not any(info.values())
    assert torch.equal(logits(model), logits(models.load(either)))
    assert torch.equal(logits(copy.deepcopy(model)), logits(model))
    narrow = load(either, dtype=torch.bfloat16)
    assert torch.equal(logits(narrow), logits(models.load(either, dtype=torch.bfloat16)))
    assert model.generate(TOKENS[:1], min_new_tokens=2, max_new_tokens=2).shape == (1, 26)
    with pytest.raises(ValueError, match="copy its folder"):
        model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"Model of transformers .* differ in"):
        transformers.AutoModel.from_pretrained(either)
    with pytest.raises(ValueError, match=r"differ in model\.layers\.2"):
        load(either, num_hidden_layers=3)


def test_from_pretrained_fetches_the_rest_of_the_same_commit(dense, hub):
    hub.publish("owner/name", dense)
    for name in ("config.json", "outer.safetensors"):  # what transformers itself would fetch
        hub.hf_hub_download("owner/name", name)
    hub.publish("owner/name", dense.with_name("source"))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "owner/name", cache_dir=hub.cache, local_files_only=True
    )
    assert torch.equal(logits(model), logits(models.load(dense)))


LOAD_WITHOUT_SLANTILE = """
import sys, transformers
transformers.AutoModelForCausalLM.from_pretrained(sys.argv[1], ignore_mismatched_sizes=True)
"""


def run_python(code, folder):
    return subprocess.run([sys.executable, "-c", code, folder], capture_output=True, text=True)


def test_without_our_import_transformers_finds_no_weights(dense):
    last = run_python(LOAD_WITHOUT_SLANTILE, dense).stderr.splitlines()[-1]
    assert last.startswith("OSError")
    assert "model.safetensors" in last


def test_tune_takes_each_layers_formats(mixture, capsys):
    assert main(["tune", "--config", str(mixture), "--m", "1", "--dry-run", "--json"]) == 0
    jobs = json.loads(capsys.readouterr().out)
    found = {
        (n, j["problem"]["op"], j["problem"].get("b_format")) for j in jobs for n in j["layers"]
    }
    assert found >= {
        ("q", "quant_matmul", "int5"),
        ("expert_up", "grouped_quant_matmul", "int8"),
        ("router", "matmul", None),
        ("lm_head", "quant_matmul", "int5"),
    }


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["groups"][1].update(weights=["int6"]), r"o_proj\.codes has shape"),
        (lambda m: m["groups"][1].update(weights=["mxfp4"]), r"weights is \['mxfp4'\]"),
        (lambda m: m["groups"][1].update(layers=["model.norm"]), "no place for the layers"),
        (lambda m: m["groups"].append(m["groups"][1]), "lists a layer twice"),
        (lambda m: m["groups"].pop(3), "only one projection"),
        (lambda m: m["groups"].pop(), "lists no lm_head"),
        (lambda m: m["embedding"].update(tied=False), r"no tensor model\.embed_tokens\.codes"),
        (lambda m: m["embedding"].update(tied=False, weights="fp8"), "'fp8', which is unknown"),
    ],
)
def test_a_wrong_manifest_is_refused(mixture, change, message, tmp_path):
    edit_json(shutil.copytree(mixture, tmp_path / "copy") / "slantile.json", change)
    with pytest.raises(ValueError, match=message):
        models.load(tmp_path / "copy")
