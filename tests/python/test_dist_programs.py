"""The tensor-parallel benchmark and examples, started as a user would start them."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import ranks

from slantile.cli import main

ROOT = Path(__file__).parents[2]
SHAPED_LINK = ROOT / "bench" / "shaped-link.sh"
ONE_ROUND = "--seconds", 0, "--rounds", 1, "--json"


@pytest.mark.parametrize("transport", ["mpi", "gloo"])
def test_bench_reports_once_under_a_launcher(transport, tmp_path):
    picture = tmp_path / "timeline.png"
    command = ["-m", "slantile", "bench", "--rows", "*-m64", "all-gather-m1", "--plot", picture]
    process = ranks.run([*ranks.launcher(transport, 2), *command, *ONE_ROUND])
    rows = json.loads(process.stdout)["suites"]["dist"]["rows"]
    assert len(rows) == 4
    for row in rows:
        assert row["facts"]["ranks"] == 2
        assert [each["right"] for each in row["contenders"]] == [True, True]
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_bench_times_the_decoder_beside_one_process():
    command = ["-m", "slantile", "bench", "--rows", "decode-135m", *ONE_ROUND]
    process = ranks.run([*ranks.launcher("mpi", 2), *command])
    (row,) = json.loads(process.stdout)["suites"]["dist"]["rows"]
    assert [each["right"] for each in row["contenders"]] == [True, True]


def test_bench_asks_for_a_launcher(capsys):
    assert main(["bench", "dist"]) == 1
    assert "mpirun or torchrun" in capsys.readouterr().err


def test_the_shaped_link_is_private_and_goes_away():
    probe = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--mount-proc", "true"]
    if not all(map(shutil.which, ("unshare", "tc"))) or subprocess.run(probe).returncode != 0:
        pytest.skip("needs iproute2 and permission to make namespaces")
    inside = "tc qdisc show dev lo; readlink /proc/self/ns/net; sleep 900 & exit 7"
    process = ranks.run([SHAPED_LINK, "300mbit", "sh", "-c", inside], check=False)
    assert process.returncode == 7, process.stderr  # and `sleep` no longer holds the pipes
    shaping, namespace = process.stdout.splitlines()
    assert "tbf" in shaping and "300Mbit" in shaping
    assert namespace != str(Path("/proc/self/ns/net").readlink())
    assert ranks.run([SHAPED_LINK, "fast", "true"], check=False).returncode == 2


def test_cpp_example():
    ranks.require("mpi")
    built = list(ROOT.glob("build/*/examples/mpi_mlp"))
    if not built:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("examples/mpi_mlp is not built")
    newest = max(built, key=lambda path: path.stat().st_mtime)
    assert ranks.run([*ranks.mpirun(3), newest]).stdout.count("match the whole MLP") == 3


@pytest.mark.model
@pytest.mark.skipif(importlib.util.find_spec("transformers") is None, reason="needs transformers")
def test_a_real_model_on_two_ranks():
    ranks.require("mpi")
    example = ROOT / "examples" / "tensor_parallel_model.py"
    process = ranks.run([*ranks.mpirun(2), sys.executable, example, "--new-tokens", 12])
    report = json.loads(process.stdout)
    assert "Paris" in report["text"]
    assert report["share_of_projection_weights"] == 0.5
    assert report["same_bits"]
