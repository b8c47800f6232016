"""The quantised operators on CUDA tensors, against the CPU's."""

import math

import pytest
import torch
from tensors import (
    DEVICE,
    DTYPES,
    assert_close_to_product,
    assert_same,
    coarse,
    laid_out,
    normal,
    on_cpu,
)

import slantile as st
from slantile.torch import FlatQuantLinear

FORMATS = ("int4", "int8", "mxfp4")
ON_GPU = pytest.mark.gpu


def assert_same_codes(got, expected):
    assert (got.format, got.shape) == (expected.format, expected.shape)
    assert_same(got.codes, expected.codes)
    assert_same(got.scales, expected.scales)


def moved(q):
    return st.Quantized(on_cpu(q.codes), on_cpu(q.scales), q.format, q.shape)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(5, 77), pytest.param((3000, 4096), marks=ON_GPU)])
def test_quantize_and_dequantize(format, dtype, shape):
    x = normal(*shape, dtype=dtype)
    x[0], x[1, 3], x[2] = 0, math.nan, x[2] * 2.0**-130
    options = {"dst_max": 7} if format == "mxfp4" else {"clip_ratio": 0.9}
    expected = st.quantize(on_cpu(x), format, **options)
    for layout in ("row", "col"):
        q = st.quantize(laid_out(x, layout), format, **options)
        assert_same_codes(q, expected)
    assert_same(st.dequantize(q), st.dequantize(expected))


@pytest.mark.parametrize(("format", "qmax"), [("int4", 7), ("int8", 127)])
@pytest.mark.parametrize("rows", [12, pytest.param(20000, marks=ON_GPU)])
def test_values_beside_a_tie_round_as_a_division_does(format, qmax, rows):
    sizes = 2 ** torch.linspace(-146, 118, rows, dtype=torch.float64)
    peaks = (qmax * sizes * (1 + torch.rand(rows))).float()[:, None]
    ties = (torch.arange(-qmax, qmax) + 0.5) * (peaks / qmax)
    x = torch.cat((peaks, ties, ties.nextafter(peaks), ties.nextafter(-peaks)), 1).to(DEVICE)
    assert_same_codes(st.quantize(x, format), st.quantize(on_cpu(x), format))


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    ("tokens", "m", "n"),
    [
        (3, 3, 5),
        (2, 64, 76),
        (1, 256, 200),
        *(
            pytest.param(700, m, n, marks=ON_GPU)
            for m, n in (
                (64, 64),
                (86, 128),
                (112, 128),
                (128, 148),
                (168, 176),
                (1, 256),
                (256, 1),
                (256, 256),
            )
        ),
    ],
)
def test_flat_quant(format, tokens, m, n):
    for dtype in DTYPES if m * n < 100 or tokens > 3 else DTYPES[:1]:
        x, p1, p2 = (coarse(*shape, dtype=dtype) for shape in ((tokens, m, n), (m, m), (n, n)))
        expected = st.flat_quant(on_cpu(x), on_cpu(p1), on_cpu(p2), format=format)
        assert_same_codes(st.flat_quant(x.flatten(1), p1, p2, format=format), expected)
    expected = st.flat_quant(on_cpu(x), on_cpu(p1), format=format)
    assert_same_codes(st.flat_quant(x, laid_out(p1, "col"), format=format), expected)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "shape",
    [
        (3, 1120, 40),
        (40, 1120, 24),
        (35, 77, 9),
        pytest.param((16, 4096, 14336), marks=ON_GPU),
        pytest.param((100, 4096, 4096), marks=ON_GPU),
        pytest.param((700, 4128, 4100), marks=ON_GPU),
        pytest.param((40, 140000, 40), marks=ON_GPU),
    ],
)
def test_quant_matmul(format, shape):
    m, k, n = shape
    x = st.quantize(normal(m, k), format)
    w = st.quantize(normal(n, k), "mxfp4" if format == "mxfp4" else "int4")
    result = st.quant_matmul(x, w)
    assert_close_to_product(result, st.dequantize(x), st.dequantize(w).T)
    alone = st.Quantized(x.codes[-1:], x.scales[-1:], format, (1, k))
    assert_same(st.quant_matmul(alone, w), result[-1:])
    assert_same(st.quant_matmul(alone, st.pack(w)), result[-1:])
    for plan in st.candidates(op="quant_matmul", m=1, k=k, n=1, a_format=format, device="cuda"):
        for weights in (w, st.pack(w)):
            assert_same(st.quant_matmul(x, weights, plan=plan), result)
    if format != "mxfp4":
        bias = normal(n)
        expected = st.quant_matmul(moved(x), moved(w), bias=on_cpu(bias), out_dtype="bfloat16")
        assert_same(st.quant_matmul(x, w, bias=bias, out_dtype="bfloat16"), expected)


def test_quant_matmul_takes_the_plans_of_the_device():
    x, w = st.quantize(normal(5, 72), "int8"), st.quantize(normal(19, 72))
    problem = {"op": "quant_matmul", "m": 5, "k": 72, "n": 19}
    plans = st.candidates(**problem, device="cuda")
    assert [plan.kernel for plan in plans] == ["stream", "stream", "tiled"]
    for plan in plans:
        assert_same(st.quant_matmul(x, w, plan=plan), st.quant_matmul(x, w))
    with pytest.raises(ValueError, match="expected stream 16x32 or stream 64x32 or tiled 128x128"):
        st.quant_matmul(x, w, plan=st.plan(**problem))


def test_mxfp4_keeps_every_code_at_both_ends_of_its_range():
    codes = torch.arange(256, device=DEVICE).to(torch.uint8).view(16, 16)
    ones = st.quantize(torch.eye(32, device=codes.device), "mxfp4")
    plans = st.candidates(op="quant_matmul", m=1, k=1, n=1, a_format="mxfp4", device="cuda")
    for exponent in (0, 1, 127, 252, 255):
        w = st.Quantized(codes, torch.full_like(codes[:, :1], exponent), "mxfp4", (16, 32))
        for plan in plans:
            assert_same(st.quant_matmul(ones, w, plan=plan), st.dequantize(w).T)


def test_a_strategy_is_for_the_cpu():
    with pytest.raises(ValueError, match="strategy"):
        st.flat_quant(coarse(1, 4, 4), coarse(4, 4), strategy="split")


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
def test_packed_weights_are_the_cpus(format):
    w = st.quantize(normal(19, 77), format)
    w.codes[:, -1] |= 0xF0
    assert_same_codes(st.pack(w), st.pack(moved(w)))
    with pytest.raises(ValueError, match="int8"):
        st.pack(st.quantize(normal(2, 8), "int8"))


def test_the_quantised_layer(monkeypatch):
    linear = torch.nn.Linear(64, 24, device=DEVICE, dtype=torch.bfloat16)
    factor = torch.eye(8, device=DEVICE)
    layer = FlatQuantLinear.from_linear(linear, factor, factor)
    x = coarse(3, 64)
    with torch.no_grad():
        weight = st.quantize(linear.weight)
        expected = st.quant_matmul(st.quantize(x), weight, bias=linear.bias, out_dtype=x.dtype)
        assert_same(layer(x), expected)
        monkeypatch.setattr("slantile.torch.quant_linear._needs_operators", lambda: True)
        assert_same(layer(x), expected)
