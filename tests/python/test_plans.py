"""Tile orders, plans, and the tuner with its cache."""

import dataclasses
import math
import pickle
import re
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some
from support import F32, assert_same_bits, environment, random, run_script

import slantile as st
from slantile._formats import FORMATS

QUANT_PAIRS = [("int4", "int4"), ("int8", "int4"), ("mxfp4", "mxfp4")]
SHAPE = {"m": 40, "k": 64, "n": 96}
TUNE = f"import slantile as st; print(st.tune(**{SHAPE}))"
PLAN_AND_MULTIPLY = f"""
    import ml_dtypes, numpy as np, slantile as st
    a, b = np.ones((40, 64), ml_dtypes.bfloat16), np.ones((64, 96), ml_dtypes.bfloat16)
    assert (st.matmul(a, b) == 64).all()
    print(st.plan(**{SHAPE}))
"""


def cache_files(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert files
    return files


def test_diagonal_order():
    expected = [[0, 4, 8, 12], [13, 1, 5, 9], [10, 14, 2, 6], [7, 11, 15, 3]]
    assert st.tile_order(4, 4, "diagonal", 4).tolist() == expected


@given(
    rows=some.integers(0, 20),
    cols=some.integers(0, 20),
    order=some.sampled_from(["row", "panel", "diagonal"]),
    group=some.integers(1, 9),
)
def test_every_tile_starts_once(rows, cols, order, group):
    starts = st.tile_order(rows, cols, order, group)
    assert starts.shape == (rows, cols)
    assert sorted(starts.ravel()) == list(range(rows * cols))


@pytest.mark.parametrize(
    "arguments", [(-1, 2), (2, 2, "spiral"), (2, 2, "panel", 0), (2**40, 2**40)]
)
def test_bad_tile_orders(arguments):
    with pytest.raises(ValueError, match=r"rows|order|group|tiles"):
        st.tile_order(*arguments)


def test_a_plan_is_a_value():
    plan = st.plan(m=300, k=200, n=100)
    assert plan == st.candidates(m=300, k=200, n=100)[0] == pickle.loads(pickle.dumps(plan))
    assert f"tile_m={plan.tile_m}" in repr(plan)
    varied = plan.replace(tile_m=7, tile_n=16, order="diagonal", group=3)
    assert len({plan, varied, dataclasses.replace(plan, tuned=True)}) == 2
    a, b = random((300, 200)), random((200, 100), seed=1)
    assert_same_bits(st.matmul(a, b, plan=varied), st.matmul(a, b))


@pytest.mark.parametrize(
    "change",
    [
        {"tile_m": 0},
        {"tile_n": 17},
        {"tile_m": 2.5},
        {"block_k": 100},
        {"block_m": 2**70},
        {"threads": -1},
        {"order": "spiral"},
        {"kernel": "magic"},
    ],
    ids=str,
)
def test_a_bad_plan_is_named_and_writes_nothing(change):
    x, out = np.ones((64, 64), F32), np.zeros((64, 64), F32)
    with pytest.raises((ValueError, TypeError), match=next(iter(change))):
        st.matmul(x, x, out=out, plan=st.plan(m=64, k=64, n=64).replace(**change))
    assert not out.any()


@pytest.mark.parametrize(
    "change", [{"m": -1}, {"dtype": "int8"}, {"b_layout": "zigzag"}, {"op": "conv"}], ids=str
)
def test_bad_problems(change):
    with pytest.raises((ValueError, TypeError), match=str(*change.values())):
        st.plan(**SHAPE | change)


def test_tuning_reports_its_trials_and_changes_no_bit():
    shape = {"m": 48, "k": 300, "n": 112}
    a, b = random((48, 300), F32), random((300, 112), F32, 1)
    before, trials = st.matmul(a, b), []
    best = st.tune(**shape, dtype=F32, on_trial=trials.append)
    assert best.tuned
    assert best in st.candidates(**shape, dtype=F32)
    assert st.plan(**shape, dtype=F32).tuned
    assert not st.plan(**shape).tuned
    assert trials[-1].done == trials[-1].total
    assert all(0 < trial.seconds < math.inf for trial in trials)
    assert_same_bits(st.matmul(a, b), before)


@pytest.mark.parametrize(("a_format", "b_format"), QUANT_PAIRS)
def test_quant_matmul_is_planned_and_tuned_without_changing_a_bit(a_format, b_format):
    x, w = st.quantize(random((9, 75)), a_format), st.quantize(random((37, 75), seed=1), b_format)
    expected = st.quant_matmul(x, w)
    problem = {"op": "quant_matmul", "m": 9, "k": 75, "n": 37, "a_format": a_format}
    plans = st.candidates(**problem, b_format=b_format)
    assert plans[0] == st.plan(**problem)
    for plan in plans:
        assert_same_bits(st.quant_matmul(x, w, plan=plan), expected)
    with pytest.raises(ValueError, match=r"plan\.tile_n is 7"):
        st.quant_matmul(x, w, plan=plans[0].replace(tile_n=7))

    assert st.tune(**problem, b_layout="nz") in st.candidates(**problem, b_layout="nz")
    assert st.plan(**problem, b_layout="nz").tuned
    assert not st.plan(**problem).tuned
    assert_same_bits(st.quant_matmul(x, st.pack(w)), expected)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"op": "quant_matmul", "b_format": "mxfp4"}, "a_format is int8 and b_format is mxfp4"),
        ({"op": "quant_matmul", "a_format": "int3"}, "int3.*int4, int8, mxfp4"),
        ({"op": "quant_matmul", "batch": 2}, "batch is 2"),
        ({"a_format": "int8"}, "only quant_matmul"),
    ],
)
def test_bad_quantised_problems(fields, cause):
    with pytest.raises(ValueError, match=cause):
        st.plan(m=1, k=1, n=1, **fields)


@pytest.mark.parametrize("name", FORMATS)
def test_the_table_of_formats_describes_what_quantize_returns(name):
    q, format = st.quantize(random((3, 67)), name), FORMATS[name]
    assert (q.codes.shape, q.codes.dtype) == (format.code_shape(3, 67), format.code_dtype)
    assert (q.scales.shape, q.scales.dtype) == (format.scale_shape(3, 67), format.scale_dtype)


def test_interrupted_tuning_stores_nothing():
    def interrupt(trial):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        st.tune(m=50, k=70, n=90, on_trial=interrupt)
    assert not st.plan(m=50, k=70, n=90).tuned


def test_the_cache_survives_a_restart_and_damage_is_a_miss(tmp_path):
    tuned = run_script(TUNE, SLANTILE_CACHE_DIR=tmp_path)
    assert run_script(PLAN_AND_MULTIPLY, SLANTILE_CACHE_DIR=tmp_path) == tuned
    originals = {path: path.read_bytes() for path in cache_files(tmp_path)}
    for damage in (
        lambda data: b"",
        lambda data: data[: len(data) // 2],
        lambda data: re.sub(rb"(tiled|stream) \d+", rb"\1 99999999999", data),
        lambda data: np.random.default_rng(0).bytes(4096),
    ):
        for path, data in originals.items():
            path.write_bytes(damage(data))
        assert "tuned=False" in run_script(PLAN_AND_MULTIPLY, SLANTILE_CACHE_DIR=tmp_path)
    tuned = run_script(TUNE, SLANTILE_CACHE_DIR=tmp_path)
    assert run_script(PLAN_AND_MULTIPLY, SLANTILE_CACHE_DIR=tmp_path) == tuned


def test_an_unwritable_cache_stops_no_product(tmp_path):
    (tmp_path / "file").touch()  # unlike permissions, this stops root too
    variables = {"SLANTILE_CACHE_DIR": tmp_path / "file" / "cache", "SLANTILE_AUTOTUNE": 1}
    assert run_script(PLAN_AND_MULTIPLY, **variables).startswith("Plan(")


def test_four_writers_lose_no_entry(tmp_path):
    script = "import sys, slantile as st\nfor k in 8, 16, 24: st.tune(m=8, k=k, n=int(sys.argv[1]))"
    variables = {"SLANTILE_CACHE_DIR": tmp_path, "SLANTILE_NUM_THREADS": 1}
    writers = [
        subprocess.Popen([sys.executable, "-c", script, str(n)], env=environment(**variables))
        for n in (16, 32, 48, 64)
    ]
    assert [writer.wait(timeout=600) for writer in writers] == [0] * 4
    count = """
        import slantile as st
        print(sum(st.plan(m=8, k=k, n=n).tuned for k in (8, 16, 24) for n in (16, 32, 48, 64)))
    """
    assert run_script(count, **variables) == "12"


def test_autotuning_does_not_touch_out(isa, tmp_path):
    script = """
        import numpy as np, slantile as st
        a, b, out = (np.ones(shape, np.float32) for shape in ((256, 8), (8, 256), (256, 256)))
        st.matmul(a, b, beta=1, out=out)
        print(np.unique(out), st.plan(m=256, k=8, n=256, dtype="f32").tuned)
    """
    variables = {"SLANTILE_CACHE_DIR": tmp_path, "SLANTILE_AUTOTUNE": 1, "SLANTILE_ISA": isa}
    assert run_script(script, **variables) == "[9.] True"
