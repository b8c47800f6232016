"""The stages of `make test-gpu`, with steps that start nothing."""

import fnmatch
import importlib
from pathlib import Path

import pytest

from slantile.bench.suites import cuda


@pytest.fixture
def runner(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1])
    return importlib.import_module("run_on_gpu")


def test_each_stage_fits_ten_minutes_with_its_build(runner):
    before = sum(step.seconds for step in runner.preparation())
    assert list(runner.stages())[:2] == ["conformance", "benchmark"]
    for turns in runner.stages().values():
        assert before + sum(max(step.seconds for step in turn) for turn in turns) < 590


def test_the_benchmark_stage_has_every_row(runner):
    words = [word for (step,) in runner.stages()["benchmark"] for word in step.command]
    for row in cuda.rows():
        assert any(fnmatch.fnmatch(row.name, word) for word in words), row.name


@pytest.mark.parametrize("families", ["matmul", "matmul hopper"])
def test_only_the_chosen_stage_runs_as_far_as_the_gpu_allows(
    runner, families, monkeypatch, tmp_path
):
    ran = []

    def pretend(step, _environment, _seconds):
        ran.append(step.name)
        step.verdict, step.output = "passed", families

    monkeypatch.setattr(runner.Step, "_wait", pretend)
    assert runner.main(["hopper", "--report", str(tmp_path / "report")]) == 0
    assert len(ran) == (5 if "hopper" in families else 4)
    assert ("skipped" in (tmp_path / "report").read_text()) == ("hopper" not in families)
