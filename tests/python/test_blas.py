"""libslantile_blas, under the Netlib testers and as programs meet it."""

import ctypes
import functools
import json
import os
import re
import sys
import sysconfig
from pathlib import Path

import native
import numpy as np
import pytest
from support import BF16, F32, assert_same_bits, random, run_python, run_script

import slantile as st

ROUTINES = {"cblas_sdot", "cblas_sgemm", "cblas_sbgemm", "sdot_", "sgemm_"}
NETLIB = Path("/usr/lib", sysconfig.get_config_var("MULTIARCH") or "", "blas")
ROW_MAJOR, COL_MAJOR, PLAIN, TRANSPOSED = 101, 102, 111, 112
# name: (the routine, its input, the file of its report, lines that the report must have)
TESTERS = {
    "xblat1s": ("sdot_", None, None, [r"SDOT\s+----- PASS -----"]),
    "xscblat1": ("cblas_sdot", None, None, [r"CBLAS_SDOT\s+----- PASS -----"]),
    "xblat3s": (
        "sgemm_",
        "sblat3.in",
        "sblat3.out",
        ["SGEMM +PASSED THE TESTS OF ERROR-EXITS", "SGEMM +PASSED THE COMPUTATIONAL TESTS"],
    ),
    "xscblat3": (
        "cblas_sgemm",
        "sin3",
        None,
        [
            "cblas_sgemm +PASSED THE TESTS OF ERROR-EXITS",
            "cblas_sgemm +PASSED THE COLUMN-MAJOR +COMPUTATIONAL TESTS",
            "cblas_sgemm +PASSED THE ROW-MAJOR +COMPUTATIONAL TESTS",
        ],
    ),
}


@functools.cache
def library():
    return run_python("-m", "slantile", "info", "--blas-path")


def gemm(a, b, c, alpha=1.0, beta=0.0, layout=ROW_MAJOR):
    """Each array is contiguous along one axis, and `c` along the one that `layout` says."""

    def describe(x):
        by_rows = x.strides[1] == x.itemsize
        form = PLAIN if by_rows == (layout == ROW_MAJOR) else TRANSPOSED
        return form, ctypes.c_void_p(x.ctypes.data), max(x.strides) // x.itemsize

    (form_a, *at_a), (form_b, *at_b), (_, *at_c) = map(describe, (a, b, c))
    routine = getattr(ctypes.CDLL(library()), "cblas_sbgemm" if a.dtype == BF16 else "cblas_sgemm")
    alpha, beta = ctypes.c_float(alpha), ctypes.c_float(beta)
    routine(layout, form_a, form_b, *c.shape, a.shape[1], alpha, *at_a, *at_b, beta, *at_c)
    return c


def test_only_the_five_routines_are_exported():
    assert native.exported_by(library()) == ROUTINES
    report = json.loads(run_python("-m", "slantile", "info", "--blas-path", "--json"))
    assert report == {"blas_path": library()}


def test_importing_the_package_leaks_no_blas():
    assert native.exported_by(st._core.__file__) == {"PyInit__core"}
    script = "import slantile.cli; print('slantile_blas' in open('/proc/self/maps').read())"
    assert run_script(script) == "False"


def run_tester(name, folder, **variables):
    if not (NETLIB / name).exists():
        native.missing("needs Debian's libblas-test")
    _, data, report, _ = TESTERS[name]
    with Path(NETLIB / data if data else os.devnull).open() as stdin:
        process = native.run(
            NETLIB / name,
            cwd=folder,
            stdin=stdin,
            LD_PRELOAD=library(),
            LD_LIBRARY_PATH=NETLIB,
            **variables,
        )
    return process.stdout + ((folder / report).read_text() if report else ""), process.stderr


@pytest.mark.parametrize("name", TESTERS)
def test_netlib(name, tmp_path):
    """The testers exit with 0 whatever they find, so their reports are read."""
    routine, *_, verdicts = TESTERS[name]

    def assert_passed(report):
        assert all(re.search(verdict, report) for verdict in verdicts), report
        assert not re.search(r"FAIL|FATAL|SUSPECT|ILLEGAL|\*\*\*\*\*", report), report

    report, log = run_tester(name, tmp_path, LD_DEBUG="bindings")
    assert_passed(report)
    assert set(re.findall(rf"to (\S+) \[0\]: normal symbol `{routine}'", log)) == {library()}
    assert "libslantile_blas:" not in log

    # Only a call can give this warning. It also puts the plain loops through the testers.
    report, log = run_tester(name, tmp_path, SLANTILE_ISA="avx9")
    assert_passed(report)
    assert log.count("libslantile_blas: SLANTILE_ISA is 'avx9'") == 1


@pytest.mark.parametrize("dtype", [F32, BF16])
@pytest.mark.parametrize("layout", [ROW_MAJOR, COL_MAJOR])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_has_the_bits_of_matmul(dtype, layout, orders):
    a = random((40, 600), dtype).copy(orders[0])[:37, :530]
    b = random((530, 45), dtype, seed=1).copy(orders[1])
    c = random((37, 45), F32, seed=2).copy("C" if layout == ROW_MAJOR else "F")
    expected = st.matmul(a, b, alpha=0.3, beta=-2, out=c.copy())
    assert_same_bits(gemm(a, b, c, 0.3, -2, layout), expected)


@pytest.mark.parametrize("layout", [ROW_MAJOR, COL_MAJOR])
@pytest.mark.parametrize("orders", ["CC", "CF", "FC", "FF"])
def test_small_products_have_the_bits_of_matmul(layout, orders):
    sizes = np.random.default_rng(0).integers(2, [70, 40, 70], (40, 3)).tolist()
    sizes += np.random.default_rng(0).integers(2, 18, (40, 3)).tolist()
    for seed, (m, k, n) in enumerate([*sizes, (2, 256, 8), (2, 257, 8), (64, 64, 64), (32, 2, 64)]):
        a = random((m + 1, k + 3), F32, seed).copy(orders[0])[:m, :k]
        b = random((k + 2, n + 1), F32, seed + 1).copy(orders[1])[:k, :n]
        # These products underflow to zeros of both signs.
        a[0] *= 1e-30
        b[:, 0] *= 1e-30
        for alpha, beta in ((1, 0), (-1, 1), (0.3, 0)):
            whole = random((m + 1, n + 1), F32, 2).copy("C" if layout == ROW_MAJOR else "F")
            expected = whole.copy()
            st.matmul(a, b, alpha=alpha, beta=beta, out=expected[:m, :n])
            gemm(a, b, whole[:m, :n], alpha, beta, layout)
            assert_same_bits(whole, expected)


def test_sdot_has_the_bits_of_dot_in_any_rounding_mode():
    sdot, libm = ctypes.CDLL(library()).cblas_sdot, ctypes.CDLL("libm.so.6")
    sdot.restype = ctypes.c_float
    x, y = random((30000,), F32), random((30000,), F32, seed=1)
    at_x, at_y = ctypes.c_void_p(x.ctypes.data), ctypes.c_void_p(y.ctypes.data)
    cases = [(n, step) for n in (*range(80), 511, 512, 600, 8192, 8193) for step in (1, 3)]
    expected = [st.dot(x[::step][:n], y[:n]) for n, step in cases]
    # These are the constants of x86 and of Arm. Each C library refuses the other's.
    for mode in (0, 0x400, 0x800, 0xC00, 0x400000, 0x800000, 0xC00000):
        libm.fesetround(mode)
        try:
            got = [sdot(n, at_x, step, at_y, 1) for n, step in cases]
        finally:
            libm.fesetround(0)
        assert got == expected


def test_what_blas_does_not_read():
    nans, ones = np.full((3, 3), np.nan, F32), np.ones((3, 3), F32)
    assert (gemm(ones, ones, nans.copy()) == 3).all()
    assert (gemm(nans, nans, ones.copy(), alpha=0, beta=2) == 2).all()
    assert (gemm(ones[:, :0], ones[:0], ones.copy(), alpha=np.inf, beta=2) == 2).all()


@pytest.mark.parametrize(("side", "beta"), [(70, 1), (60, 0), (40, 0)])
def test_an_output_that_overlaps_the_inputs_gets_their_product(side, beta, capfd):
    c = random((side, side), F32)
    expected = st.matmul(c, c, beta=beta, out=c.copy())
    assert_same_bits(gemm(c, c, c, beta=beta), expected)
    assert capfd.readouterr().err == ""


def after_an_illegal_argument(*loaded):
    """What a fresh process prints, since this one may have loaded a handler."""
    script = f"""if True:
        import ctypes
        for path in {loaded!r}:
            ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
        one, c = ctypes.c_float(1), (ctypes.c_float * 4)(1, 1, 1, 1)
        sgemm = ctypes.CDLL({library()!r}).cblas_sgemm
        sgemm({ROW_MAJOR}, {PLAIN}, {PLAIN}, 2, 2, 2, one, c, 1, c, 2, one, c, 2)
        assert list(c) == [1, 1, 1, 1]
    """
    process = native.run(sys.executable, "-c", script)
    return process.stdout + process.stderr


def test_without_a_handler_an_illegal_argument_is_printed():
    assert "parameter 9 of cblas_sgemm" in after_an_illegal_argument()


def test_mkls_handler_hears_of_an_illegal_argument():
    torch = pytest.importorskip("torch")
    if not torch.backends.mkl.is_available():
        pytest.skip("this PyTorch has no MKL")
    printed = after_an_illegal_argument(str(Path(torch.__file__).parent / "lib/libtorch_cpu.so"))
    assert re.search("MKL ERROR: Parameter 9 .* cblas_sgemm", printed)


@pytest.mark.parametrize("variable", ["SLANTILE_ISA", "SLANTILE_NUM_THREADS", "SLANTILE_AUTOTUNE"])
def test_a_bad_setting_is_named_and_gives_the_bits_of_fmas(variable, tmp_path):
    script = f"""if True:
        import numpy as np, test_blas as t
        t.library = lambda: {library()!r}
        a, b, c = t.random((9, 700)), t.random((700, 5), seed=1), t.random((9, 5), t.F32)
        np.save({str(tmp_path / "c")!r}, t.gemm(a, b, c, 0.3, 1.7))
    """
    path = os.pathsep.join([str(Path(__file__).parent), str(Path(st.__file__).parents[1])])
    process = native.run(sys.executable, "-c", script, PYTHONPATH=path, **{variable: "plenty"})
    assert f"{variable} is 'plenty'" in process.stderr
    a, b, c = random((9, 700)), random((700, 5), seed=1), random((9, 5), F32)
    assert_same_bits(
        np.load(tmp_path / "c.npy"), st.matmul(a.astype(F32), b, alpha=0.3, beta=1.7, out=c)
    )


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    native.require("cc")
    program = tmp_path_factory.mktemp("blas") / "user"
    source = Path(__file__).with_name("blas_user.c")
    native.run("cc", *native.WARNINGS, "-pthread", source, library(), "-o", program)
    return program


@pytest.mark.parametrize("moment", ["exit", "thread-end", "fork", "no-memory"])
def test_awkward_moments(user, moment):
    process = native.run(
        user,
        moment,
        LD_LIBRARY_PATH=Path(library()).parent,
        SLANTILE_NUM_THREADS=2,
        MALLOC_PERTURB_=165,
        MALLOC_MMAP_THRESHOLD_=4096,  # so that scratch is unmapped when it is freed
    )
    assert process.stdout.split() == ["right", "right"]
    assert ("out of memory" in process.stderr) == (moment == "no-memory")
