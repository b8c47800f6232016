"""`slantile bench model`. Scripts stand in for llama.cpp's programs."""

import json
import sys

import pytest

from slantile.bench import random_model
from slantile.bench.suites import model as model_suite
from slantile.cli import main

TINY = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 300}
# The file "fast" takes one second with repacking and no flash attention, and otherwise longer.
STAND_IN = f"""#!{sys.executable} -IS
import sys
words = " ".join(sys.argv)
repacks = "--repack" in words and "--repack 0" not in words
seconds = 1 + ("fast.gguf" not in words) + (not repacks) + 0.5 * ("-fa on" in words)
print('{{"t_tg": %f}}' % seconds if "batched" in words else '[{{"samples_ns": [%fe9]}}]' % seconds)
"""


@pytest.fixture
def bench(monkeypatch, capsys):
    monkeypatch.setitem(random_model.SHAPES, "tiny", TINY)

    def run(*options):
        brief = ("--model", "tiny", "--seconds", "0", "--rounds", "2", "--json")
        status = main(["bench", "model", *brief, *map(str, options)])
        output = capsys.readouterr()
        rows = json.loads(output.out)["suites"]["model"]["rows"] if output.out else []
        return status, {row["row"]: row for row in rows}, output.err

    return run


def test_every_row_runs_and_the_digests_agree(bench):
    status, rows, _ = bench("--full")
    assert (status, len(rows)) == (0, 6)
    digests = list(rows["same-bits"]["facts"].values())
    assert digests == digests[:1] * 4


def test_logits_that_depend_on_the_feeding_fail(bench, monkeypatch):
    feed = model_suite._Run._feed
    monkeypatch.setattr(model_suite._Run, "_feed", lambda run, count: feed(run, count) + count)
    status, _, errors = bench("--rows", "prefill")
    assert status == 1 and "slantile is wrong" in errors


def test_the_peer_is_the_fastest_way_to_run_llama_cpp(bench, tmp_path):
    for name in ("llama-bench", "llama-batched-bench"):
        (tmp_path / name).write_text(STAND_IN)
        (tmp_path / name).chmod(0o755)
    _, rows, _ = bench("--llama-cpp", tmp_path, "--gguf", "slow.gguf", "fast.gguf")
    for name, tokens in (("prefill", 512), ("decode", 64), ("decode-8-sequences", 256)):
        peers = {each["name"]: each["rate"] for each in rows[name]["contenders"]}
        assert (rows[name]["best_peer"], peers["fast repack"]) == ("fast repack", tokens)


def test_missing_binaries_are_named(bench, tmp_path):
    status, _, errors = bench("--llama-cpp", tmp_path, "--gguf", "a.gguf")
    assert status == 1 and "llama-bench: No such file" in errors
