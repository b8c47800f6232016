"""Models' folders as people have them: every way to save one, other formats, and the hub."""

import json
import shutil
from pathlib import Path

import pytest
from tiny_models import (
    STOCK,
    build,
    decoded,
    distance,
    edit_json,
    logits,
    quantize,
    save,
    torch,
    transformers,
)

from slantile import _folders, llm, models

safetensors = pytest.importorskip("safetensors.torch")
WHOLE, INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def with_tensors(change):
    def resave(folder):
        tensors = {k: t.clone() for k, t in safetensors.load_file(folder / WHOLE).items()}
        (folder / WHOLE).unlink()
        safetensors.save_file(change(tensors), folder / WHOLE, {"format": "pt"})

    return resave


def shard(folder, pattern="parts/weights-{}[a].safetensors"):
    tensors = safetensors.load_file(folder / WHOLE)
    files = {name: pattern.format(index % 3) for index, name in enumerate(tensors)}
    for file in set(files.values()):
        (folder / file).parent.mkdir(exist_ok=True)
        safetensors.save_file({k: tensors[k] for k in files if files[k] == file}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    (folder / WHOLE).unlink()


def misalign(folder):
    data = (folder / WHOLE).read_bytes()
    end = 8 + int.from_bytes(data[:8], "little")
    (folder / WHOLE).write_bytes((end - 7).to_bytes(8, "little") + data[8:end] + b" " + data[end:])


def rename(folder):
    (folder / WHOLE).rename(folder / "other.safetensors")
    edit_json(folder / "config.json", lambda c: c.update(transformers_weights="other.safetensors"))


def link(folder):
    for path in list(folder.iterdir()):
        path.symlink_to(path.rename(folder.parent / f"blob-{path.name}"))


def add_strays(folder):
    for name in (INDEX, "consolidated.safetensors", "pytorch_model.bin", "model-q4.gguf"):
        (folder / name).write_text("{}")


WAYS = {
    "float16": with_tensors(lambda t: {k: v.half() for k, v in t.items()}),
    "mixed types": with_tensors(lambda t: {k: v.float() if "k_" in k else v for k, v in t.items()}),
    "only lm_head": with_tensors(lambda t: {HEAD: t.pop(EMBEDDING)} | t),
    "two equal tables": with_tensors(lambda t: t | {HEAD: t[EMBEDDING].clone()}),
    "two tables that differ": with_tensors(lambda t: t | {HEAD: t[EMBEDDING].flip(0)}),
    "no head": with_tensors(lambda t: {k.removeprefix("model."): v for k, v in t.items()}),
    "stored frequencies": with_tensors(
        lambda t: t | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(6)}
    ),
    "shards in a subfolder": shard,
    "unaligned": misalign,
    "named by the config": rename,
    "links": link,
    "stray files": add_strays,
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save(build(tie_word_embeddings=True), tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_save_gives_transformers_logits(way, folder, tmp_path):
    WAYS[way](folder)
    exact = logits(transformers.AutoModelForCausalLM.from_pretrained(folder, **STOCK))
    for path, limit in ((folder, 1e-5), (quantize(folder, tmp_path / "out", steps=0), 0.2)):
        assert distance(decoded(llm.load(path, "float32")), exact) < limit
        assert distance(logits(models.load(path)), exact) < limit


@pytest.mark.parametrize("kind", ["granitemoe", "mixtral", "qwen3_moe"])
@pytest.mark.parametrize("as_published", [True, False])
def test_the_decoder_reads_sharded_experts_in_every_spelling(kind, as_published, tmp_path):
    model = build(kind)
    save(model, tmp_path, save_original_format=as_published, max_shard_size="30KB")
    assert distance(decoded(llm.load(tmp_path, "float32")), logits(model)) < 1e-5


def test_a_config_from_windows_changes_nothing(original, folder):
    text = (folder / "config.json").read_text()
    (folder / "config.json").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert torch.equal(decoded(llm.load(folder)), decoded(llm.load(original)))
    assert torch.equal(logits(models.load(folder)), logits(models.load(original)))


def put(name, text="{}", instead_of=()):
    def change(folder):
        (folder / name).write_text(text)
        for old in instead_of:
            (folder / old).unlink()

    return change


def cut_short(folder):
    (folder / WHOLE).write_bytes((folder / WHOLE).read_bytes()[:-9])


def by_awq(folder):
    edit_json(
        folder / "config.json", lambda c: c.update(quantization_config={"quant_method": "awq"})
    )


REFUSALS = [
    (put("q4.gguf", instead_of=[WHOLE]), "GGUF files .* are not read, so use the 16-bit model"),
    (put("q4.gguf", instead_of=[WHOLE, "config.json"]), "no config.json; GGUF files"),
    (put("quantize_config.json"), "AutoGPTQ's format; use the 16-bit model"),
    (put("quantization_config.json"), "FlatQuant's authors"),
    (put("adapter_config.json"), "PEFT adapter; merge"),
    (by_awq, "quant_method is 'awq'"),
    (put(WHOLE, "version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
    (cut_short, "cannot be read as a .safetensors file"),
    (put(INDEX, '{"weight_map": {"a": "../x"}}', [WHOLE]), "in its own folder"),
    (with_tensors(lambda t: {k: v.double() for k, v in t.items()}), "is F64; expected"),
    (with_tensors(lambda t: t | {"score.weight": torch.ones(2, 48)}), "holds score.weight"),
]


@pytest.mark.parametrize(("change", "message"), REFUSALS)
def test_what_cannot_be_read_is_named(change, message, folder, tmp_path):
    change(folder)
    for use in (llm.load, models.load, lambda path: quantize(path, tmp_path / "out")):
        with pytest.raises(ValueError, match=message):
            use(folder)
    assert list(tmp_path.iterdir()) == [folder]


def test_a_gguf_file_is_named(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    with pytest.raises(ValueError, match="GGUF files"):
        llm.load(tmp_path / "model.gguf")


def test_the_hub_gives_only_what_the_index_names(original, folder, hub):
    shard(folder)
    for name in ("consolidated.safetensors", "model-fp32.safetensors", "modeling.py"):
        (folder / name).touch()
    hub.publish("owner/name", folder)
    assert torch.equal(decoded(llm.load("owner/name")), decoded(llm.load(original)))
    weights = {name for name in hub.fetched() if name.endswith((".safetensors", ".py"))}
    assert weights == {f"weights-{index}[a].safetensors" for index in range(3)}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (put("config.json", '{"model_type": "bert"}'), "'bert' is not supported"),
        (by_awq, "another library"),
        (put("quantize_config.json"), "AutoGPTQ"),
        (put("q4.gguf", instead_of=["config.json"]), "GGUF"),
        (put("pytorch_model.bin", instead_of=[WHOLE]), "pickled"),
    ],
)
def test_no_weights_are_fetched_for_a_model_that_is_refused(change, message, folder, hub):
    change(folder)
    hub.publish("owner/name", folder)
    with pytest.raises(ValueError, match=message):
        llm.load("owner/name")
    assert not [name for name in hub.fetched() if name.endswith(("safetensors", "gguf", "bin"))]


def test_offline_what_transformers_cached_is_enough(original, folder, hub):
    shard(folder, "model-{}.safetensors")
    (folder / "merges.txt").touch()
    hub.publish("owner/name", folder)
    hub.snapshot_download("owner/name", revision=None, allow_patterns=["*.json", "model-[01]*"])
    hub.is_online = False
    with pytest.raises(OSError, match=r"out of reach: model-2\.safetensors"):
        llm.load("owner/name")
    hub.is_online = True
    hub.hf_hub_download("owner/name", "model-2.safetensors")
    hub.is_online = False
    assert torch.equal(decoded(llm.load("owner/name")), decoded(llm.load(original)))


def test_a_name_stays_the_hubs_when_its_owner_is_a_folder(original, hub, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub.publish("owner/name", original)
    Path("owner/name-4bit.partial").mkdir(parents=True)
    settings = models.Settings(samples=2, length=16, steps=0)
    about = models.quantize("owner/name", "owner/name-4bit", settings, text=original / "text")
    assert about["original"] == "owner/name"
    assert _folders.locate("owner/name-4bit") == Path("owner/name-4bit")


def test_a_broken_download_is_one_error(original, hub, monkeypatch):
    def fail(*args):
        raise RuntimeError("the connection\nwas reset")

    hub.publish("owner/name", original)
    monkeypatch.setattr(shutil, "copy", fail)
    with pytest.raises(OSError, match="from the hub: the connection was reset"):
        llm.load("owner/name")


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        ("llama", {"intermediate_size": 2 * 257, "mlp_bias": True}),
        ("qwen3_moe", {"moe_intermediate_size": 257}),
    ],
)
def test_an_awkward_width_quantises(kind, fields, tmp_path):
    """The prime 257 is too large for a factor of a transform."""
    model = build(kind, num_hidden_layers=1, **fields)
    output = quantize(save(model, tmp_path / "source"), tmp_path / "out", scheme="w8a8")
    assert distance(decoded(llm.load(output)), logits(model)) < 0.03
    assert distance(logits(models.load(output)), logits(model)) < 0.03
