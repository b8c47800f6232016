"""The benchmark's rows at tiny sizes, so that a slip in one does not wait for a GPU to show."""

import functools

import emulator
import pytest
import torch

from slantile.bench.suites import cuda


@pytest.fixture(autouse=True)
def _without_graphs(monkeypatch):
    if not emulator.CORE:
        pytest.skip("on a GPU, the benchmark itself runs")
    monkeypatch.setattr(cuda, "_DEVICE", "cpu")
    monkeypatch.setattr(cuda, "_replayed", lambda call, _calls: lambda _turn: call(0))
    monkeypatch.setattr(cuda, "_ceilings", functools.partial(cuda._ceilings, 8))
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "emulator")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: (9, 0))


@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (cuda.matmul, (3, 32, 8, "col", True)),
        (cuda.ragged, (3, 16, 32, 8, True)),
        (cuda.ragged, (3, 16, 32, 8, False)),
        (cuda.flat_quant, (2, 8, 8)),
        *((cuda.quant_matmul, (2, 64, 8, format)) for format in ("int4", "int8", "mxfp4")),
        (cuda.dot, (100,)),
    ],
)
def test_each_row_passes_right_results_and_no_others(build, arguments):
    case = build(*arguments, None, "float32" if build is cuda.dot else "bfloat16")
    for contender in case.contenders:
        result = contender.run(0)
        assert (contender.check or case.check)(result, 0) <= 1, contender.name
    wrong = (result[0], result[1] * 2) if isinstance(result, tuple) else result * 2
    assert case.check(wrong, 0) > 1
