"""`slantile quantize`, `eval`, `generate` and `bench model`."""

import json
import pydoc_data.topics
import shlex
import shutil
from pathlib import Path

import pytest
from tiny_models import TEXT, build, contents, edit_json, save, torch

from slantile.cli import main

QUICK = "--samples 4 --length 32 --steps 1"


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("prepared")
    source = save(build(), folder / "source")
    assert main(shlex.split(f"quantize {source} -o {folder}/out --text {source}/text {QUICK}")) == 0
    return folder


@pytest.fixture
def run(prepared, tmp_path, monkeypatch, capsys):
    """In a folder to which the model and its checkpoint have been moved together."""
    monkeypatch.chdir(shutil.copytree(prepared, tmp_path / "moved"))

    def run(command, status=0):
        capsys.readouterr()
        assert main(shlex.split(command)) == status
        return capsys.readouterr()

    return run


def test_quantize_reports_each_block_and_the_time_left(run):
    out, err = run(f"quantize source -o deep/er --scheme mxfp4 {QUICK} --json")
    about = json.loads(out)
    assert (about["scheme"], about["tokens"], about["original"]) == ("mxfp4", 128, "./../../source")
    first, second = err.splitlines()
    assert first.startswith(f"block 1 of 2: error {about['errors'][0]:.2%}, about ")
    assert second == f"block 2 of 2: error {about['errors'][1]:.2%}"


def test_eval_compares_with_the_original(run):
    command = "--text source/text --samples 2 --length 40"
    both = json.loads(run(f"eval out {command} --simulate --json").out)
    alone = json.loads(run(f"eval source {command} --json").out)
    assert both["original"]["perplexity"] == alone["model"]["perplexity"]
    assert both["quantised"]["perplexity"] != both["original"]["perplexity"]
    assert both["quantised"]["perplexity"] == pytest.approx(
        both["simulated"]["perplexity"], rel=0.01
    )
    assert set(both["quantised"]) == {
        "tensor_bytes",
        "perplexity",
        "kl_divergence",
        "same_top_token",
        "prefill_tokens_per_second",
        "decode_tokens_per_second",
    }
    assert both["original"]["tensor_bytes"] == 2 * sum(p.numel() for p in build().parameters())
    assert 0 < both["quantised"]["kl_divergence"] < 0.05
    assert 0.5 < both["quantised"]["same_top_token"] <= 1

    Path("source").rename("elsewhere")
    command = command.replace("source", "elsewhere")
    out, err = run(f"eval out {command}")
    assert "--original" in err
    assert f"{both['quantised']['perplexity']:.3f}" in out
    assert (
        f"{both['original']['perplexity']:.3f}"
        in run(f"eval out {command} --original elsewhere").out
    )


BRIEFLY = "--text source/text --samples 1 --length 16 --json"


def retrain(folder):
    model = build()
    model.lm_head.weight.mul_(2)
    return save(model, folder)


def test_eval_notices_that_the_original_has_changed(run):
    retrain("source")
    out, err = run(f"eval out {BRIEFLY}", 1)
    assert (out, err.count("\n")) == ("", 1)
    assert "other weights" in err
    assert "original" not in json.loads(run(f"eval out {BRIEFLY} --alone").out)
    out, err = run(f"eval out {BRIEFLY} --original source")
    assert "original" in json.loads(out)
    assert "other weights" in err

    edit_json(Path("out/slantile.json"), lambda manifest: manifest["about"].pop("model"))
    assert "original" in json.loads(run(f"eval out {BRIEFLY}").out)


def test_eval_recognises_the_original_of_a_released_checkpoint(run):
    checkpoint = Path(__file__).parent / "fixtures" / "0.2.0" / "w4a8"
    out, err = run(f"eval {checkpoint} {BRIEFLY}")
    assert ("original" in json.loads(out), err) == (True, "")


def test_eval_fetches_the_revision_that_was_quantised(run, hub):
    hub.publish("owner/name", "source")
    run(f"quantize owner/name -o new --text source/text {QUICK}")
    hub.publish("owner/name", retrain("retrained"))
    original = json.loads(run(f"eval new {BRIEFLY}").out)["original"]
    expected = json.loads(run(f"eval source {BRIEFLY}").out)["model"]
    assert original["perplexity"] == expected["perplexity"]

    edit_json(Path("new/slantile.json"), lambda manifest: manifest["about"].pop("revision"))
    assert "other weights" in run(f"eval new {BRIEFLY}", 1).err


@pytest.mark.parametrize("folder", ["out", "source"])
def test_generate_streams_what_it_reports_without_control_codes(run, folder):
    command = f"generate {folder} '[bold]Line' --tokens 60 --temperature 2 --seed 1"
    reply = json.loads(run(f"{command} --json").out)["text"]
    controls = [c for c in reply if (c < " " and c not in "\t\n") or "\x7f" <= c <= "\x9f"]
    assert controls
    assert run(command).out == reply.translate({ord(c): repr(c)[1:-1] for c in controls}) + "\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("quantize source -o out", "out exists"),
        ("quantize source -o new --text empty", "empty is empty"),
        ("quantize source -o new --text short", "short has 5 tokens"),
        ("quantize source -o new --text utf16", "utf16 is not UTF-8"),
        ("quantize source -o new --text absent", "absent: No such file"),
        ("quantize source -o new --samples 0", "samples is 0"),
        ("quantize source -o new --device tpu", "device is 'tpu'"),
        ("quantize absent -o new", "absent does not exist"),
        ("quantize source/absent -o new", "source/absent does not exist"),
        ("quantize out -o new", "quantised already"),
        ("quantize bert -o new", "'bert' is not supported"),
        ("quantize pickled -o new", "pickled .bin files are not read"),
        ("quantize awq -o new", "quantised by another library"),
        ("eval out --text empty", "empty is empty"),
        ("eval source --text source/text --simulate", "nothing to simulate"),
        ("generate out ''", "prompt is empty"),
        ("generate out hi --temperature nan", "--temperature is nan"),
        (f"generate out {'x' * 128}", "the prompt has 128 tokens"),
    ],
)
def test_bad_input_gives_one_line_and_changes_nothing(run, hub, command, message):
    for name, data in {
        "empty": b" \r\n",
        "short": b"Hello",
        "utf16": TEXT.encode("utf-16"),
    }.items():
        Path(name).write_bytes(data)
    edit_json(
        shutil.copytree("source", Path("bert")) / "config.json",
        lambda c: c.update(model_type="bert"),
    )
    awq = {"quantization_config": {"quant_method": "awq"}}
    edit_json(shutil.copytree("source", Path("awq")) / "config.json", lambda c: c.update(awq))
    (shutil.copytree("source", Path("pickled")) / "model.safetensors").rename(
        "pickled/pytorch_model.bin"
    )
    before = contents(".")
    out, err = run(command, 1)
    assert (out, err.count("\n")) == ("", 1)
    assert message in err
    assert contents(".") == before


def test_too_little_memory_is_one_line(run, monkeypatch):
    monkeypatch.setattr(torch, "cat", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    assert run(f"quantize source -o new {QUICK}", 1).err == "slantile: error: out of memory\n"


@pytest.mark.model
def test_a_real_model_keeps_its_perplexity_and_answers(run):
    """The shortest calibration, on Python's own help texts."""
    topics = sorted(pydoc_data.topics.topics.values())
    Path("seen").write_text("".join(topics[::2]))
    Path("unseen").write_text("".join(topics[1::2]))
    settings = "--samples 4 --length 128 --steps 1 --rounding nearest"
    run(f"quantize HuggingFaceTB/SmolLM2-135M-Instruct -o smol --text seen {settings}")
    rows = json.loads(run("eval smol --text unseen --samples 8 --length 96 --simulate --json").out)
    assert 1 < rows["quantised"]["perplexity"] / rows["original"]["perplexity"] < 1.4
    assert rows["quantised"]["perplexity"] == pytest.approx(
        rows["simulated"]["perplexity"], rel=0.01
    )
    assert "Paris" in run("generate smol 'What is the capital of France?' --tokens 16").out
