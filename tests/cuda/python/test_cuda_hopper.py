"""The Hopper kernels, which the emulator cannot run. They must give the general kernels' bits."""

import dataclasses
import math

import pytest
import torch
from tensors import DTYPES, assert_same, coarse, laid_out, normal, numbers

import slantile as st
from slantile import _cuda

pytestmark = pytest.mark.hopper
ON_GPU = pytest.mark.gpu
HALVES = DTYPES[:2]


@pytest.fixture(autouse=True)
def _needs_hopper():
    verdicts = dict(_cuda.self_test())
    if "hopper" not in verdicts:
        pytest.skip("needs compute capability 9.0")
    assert verdicts["hopper"] is None


def plans_of(kernel, **problem):
    plans = st.candidates(**{"m": 1, "k": 32, "n": 1} | problem, device="cuda")
    found = [plan for plan in plans if plan.kernel == kernel]
    assert found
    return found


def assert_only_it_was_written(out):
    assert (out.fill_(77)._base == 77).all(), "memory outside out was written"


SHAPES = [
    (1, 1, 1),
    (128, 64, 256),
    (129, 72, 257),
    (300, 500, 104),
    pytest.param((4100, 130, 5000), marks=ON_GPU),
    pytest.param((2048, 7168, 4096), marks=ON_GPU),
]


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("layout", ["padded row", "padded col"])
@pytest.mark.parametrize("shape", SHAPES)
def test_exact_sums(dtype, layout, shape):
    m, k, n = shape
    a = laid_out(coarse(m, k, dtype=dtype), "padded row")
    b = laid_out(coarse(k, n, dtype=dtype), layout)
    bias, old = coarse(n), coarse(m, n, dtype=dtype)
    product = 2 * a.double() @ b.double() + bias.double()
    for index, plan in enumerate(plans_of("hopper")):
        ordered = dataclasses.replace(plan, order=("row", "panel", "diagonal")[index % 3], group=3)
        for beta in (0, -1):
            out = laid_out(old, "padded row", fill=77)
            st.matmul(a, b, bias=bias, alpha=2, beta=beta, out=out, plan=ordered)
            assert_same(out, product + beta * old.double())
            assert_only_it_was_written(out)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("layout", ["padded row", "padded col"])
@pytest.mark.parametrize("shape", SHAPES)
def test_same_bits_as_the_general_kernel(dtype, layout, shape):
    m, k, n = shape
    a = laid_out(normal(2, m, k, dtype=dtype), "padded row")
    b = laid_out(normal(2, k, n, dtype=dtype), layout)
    for left, right, out_dtype in ((a, b, "float32"), (a[0], b, dtype), (a, b[1], dtype)):
        expected = st.matmul(left, right, out_dtype=out_dtype, plan=plans_of("tiled")[0])
        for plan in plans_of("hopper"):
            got = st.matmul(left, right, out_dtype=out_dtype, plan=plan)
            assert torch.equal(got.view(torch.int16), expected.view(torch.int16))


def test_a_batch_whose_entries_are_interleaved():
    a, b, out = (coarse(rows, 3, 40).transpose(0, 1) for rows in (70, 40, 70))
    for plan in plans_of("hopper"):
        assert_same(st.matmul(a, b, out=out.fill_(77), plan=plan), a.double() @ b.double())


@pytest.mark.parametrize("out_type", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "shape", [(5, 70, 24, 40), (70, 9, 136, 8), pytest.param((200, 700, 328, 520), marks=ON_GPU)]
)
def test_ragged_batches(out_type, shape):
    batch, m, k, n = shape
    lengths = torch.randint(-m // 4, m + m // 4, (batch,), device="cuda")
    valid = torch.arange(m, device="cuda") < lengths[:, None]
    a, b = normal(batch, m, k), normal(batch, k, n)
    a[~valid] = math.nan
    rows = torch.cat((a[valid], a.new_full((9, k), math.nan)))
    sizes = lengths.clamp(max=m)
    general = {"out_dtype": out_type, "plan": plans_of("tiled")[0]}
    masked = st.masked_bmm(a, b, lengths=lengths, **general)
    for plan in plans_of("hopper"):
        chosen = general | {"plan": plan}
        assert_same(st.masked_bmm(a, b, lengths=lengths, **chosen), masked)
        out = laid_out(torch.full_like(masked, 77), "padded row", fill=77)
        st.masked_bmm(a, b, lengths=lengths, out=out, plan=plan)
        assert_same(out, torch.where(valid[..., None], masked, 77))
        assert_only_it_was_written(out)
        for each in (sizes, 2 * sizes, 0 * sizes):
            expected = st.grouped_matmul(rows, b, each, **general)
            assert_same(st.grouped_matmul(rows, b, each, **chosen), expected)


@ON_GPU
def test_each_product_waits_for_the_last():
    """A kernel starts before the last one ends, and must not read its results too soon."""
    x, shift = coarse(1024, 1024), torch.eye(1024, device="cuda").roll(1, 1).bfloat16()
    st.matmul(x, shift)
    graph, y = torch.cuda.CUDAGraph(), x
    with torch.cuda.graph(graph):
        for plan in 20 * plans_of("hopper"):
            y = st.matmul(y, shift, plan=plan)
    graph.replay()
    assert_same(y, x.roll(20 * len(plans_of("hopper")), 1))


def test_operands_that_it_cannot_take_go_to_the_general_kernel():
    a, plan = coarse(64, 64), plans_of("hopper")[0]
    for left, right in ((laid_out(a, "shifted"), a), (a.T, a), (a, st.to_nz(a))):
        assert_same(st.matmul(left, right, plan=plan), left.double() @ a.double())
    got = st.masked_bmm(a[None], a, k_lengths=numbers([3]), plan=plan)
    assert_same(got[0], a[:, :3].double() @ a[:3].double())
    q, plan = st.quantize(a), plans_of("hopper", op="quant_matmul")[0]
    got = st.quant_matmul(q, q, out=laid_out(a, "shifted"), plan=plan)
    assert_same(got, st.quant_matmul(q, q))


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize(
    "shape",
    [
        (1, 32, 8),
        (131, 2208, 264),
        pytest.param((2100, 1056, 4104), marks=ON_GPU),
        pytest.param((3, 130944, 72), marks=ON_GPU),
    ],
)
def test_quant_matmul(format, shape):
    m, k, n = shape
    x, w, bias = st.quantize(normal(m, k), format), st.quantize(normal(n, k)), normal(n)
    x.codes[0], w.codes[0] = -128 if format == "int8" else 0x88, 0x88
    problem = {"op": "quant_matmul", "a_format": format}
    expected = st.quant_matmul(x, w, bias=bias, plan=plans_of("stream", **problem)[0])
    for plan in plans_of("hopper", **problem):
        for dtype in DTYPES:
            for weights in (w, st.pack(w)):
                out = laid_out(expected.new_zeros((m, n), dtype=dtype), "padded row", fill=77)
                assert_same(st.quant_matmul(x, weights, bias=bias, out=out, plan=plan), expected)
                assert_only_it_was_written(out)


@pytest.mark.parametrize("format", ["int4", "int8"])
@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("tokens", [7, pytest.param(3000, marks=ON_GPU)])
@pytest.mark.parametrize("sides", [(1, 8), (64, 64), (33, 120), (128, 24), (112, 128)])
def test_flat_quant(format, dtype, tokens, sides):
    m, n = sides
    x, p1, p2 = (normal(*shape, dtype=dtype) for shape in ((tokens, m, n), (m, m), (n, n)))
    x[0], x[1, 0, 3], x[2, -1, -1], x[3] = 0, math.nan, math.inf, x[3] * 2.0**-130
    # TMA cannot read shifted tokens.
    options = {"format": format, "clip_ratio": 0.8}
    expected = st.flat_quant(laid_out(x, "shifted"), p1, p2, **options)
    for layout in ("row", "col"):
        got = st.flat_quant(x, laid_out(p1, layout), laid_out(p2, layout), **options)
        assert_same(got.scales, expected.scales)
        assert_same(got.codes, expected.codes)
