"""Whole models on a GPU, against the same models on the CPU."""

import importlib
import json
from pathlib import Path

import pytest
import torch

import slantile.torch
from slantile import models
from slantile.cli import main

pytestmark = pytest.mark.gpu
# These sizes suit every kernel, whereas the tiny models' own suit only the general ones.
ALIGNED = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64}


@pytest.fixture
def tiny(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "python")
    return importlib.import_module("tiny_models")


@pytest.mark.parametrize(
    ("kind", "sizes", "settings"),
    [
        ("llama", ALIGNED, {"bits": 4}),
        ("qwen3", ALIGNED, {"scheme": "w4a4"}),
        ("qwen2", {}, {"scheme": "mxfp4"}),
        ("granitemoe", {}, {}),
    ],
)
def test_a_checkpoint_is_as_close_to_its_original(tiny, kind, sizes, settings, tmp_path):
    original = tiny.build(kind, **sizes)
    output = tiny.quantize(tiny.save(original, tmp_path / "source"), tmp_path / "out", **settings)
    exact = tiny.logits(original)
    on_cpu = tiny.typical_distance(tiny.logits(models.load(output)), exact)
    for dtype in (None, torch.float32):
        got = tiny.logits(models.load(output, device="cuda", dtype=dtype), tiny.TOKENS.cuda())
        assert tiny.typical_distance(got, exact) < 1.2 * on_cpu


def test_an_accelerated_model_keeps_its_logits(tiny):
    model, tokens = tiny.build(**ALIGNED).cuda().bfloat16(), tiny.TOKENS.cuda()
    exact = tiny.logits(tiny.build(**ALIGNED))
    stock = tiny.typical_distance(tiny.logits(model, tokens), exact)
    slantile.torch.accelerate(model, cuda=True)
    assert tiny.typical_distance(tiny.logits(model, tokens), exact) < 1.2 * stock


def test_the_commands(tiny, tmp_path, monkeypatch, capsys):
    def run(command):
        capsys.readouterr()
        assert main(command.split()) == 0
        return capsys.readouterr().out

    monkeypatch.chdir(tmp_path)
    tiny.save(tiny.build(**ALIGNED), "source")
    text = "--text source/text --samples 4 --length 32 --json"
    errors = [
        json.loads(run(f"quantize source -o {device} --bits 4 {text} --device {device}"))["errors"]
        for device in ("cpu", "cuda")
    ]
    assert errors[1] == pytest.approx(errors[0], rel=0.2)
    scores = [json.loads(run(f"eval cuda {text} --device {device}")) for device in ("cpu", "cuda")]
    assert scores[1]["quantised"]["perplexity"] == pytest.approx(
        scores[0]["quantised"]["perplexity"], rel=0.02
    )
    generate = "generate source Line --tokens 8 --temperature 0 --dtype float32"
    assert run(f"{generate} --device cuda") == run(generate)
