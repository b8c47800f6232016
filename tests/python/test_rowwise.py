"""Norms, softmax, activations and RoPE on NumPy arrays. The C++ tests cover their arithmetic."""

import numpy as np
import pytest
from support import BF16, DTYPES, F32, LAYOUTS, assert_same_bits, laid_out, random, wide

import slantile as st

WEIGHT, BIAS = random((2, 38), F32, seed=1)
COS, SIN = random((2, 5, 16), F32, seed=2)
CALLS = {
    "rms_norm": lambda x, **rest: st.rms_norm(x, WEIGHT, weight_offset=1, **rest),
    "layer_norm": lambda x, **rest: st.layer_norm(x, WEIGHT, BIAS, **rest),
    "softmax": st.softmax,
    "log_softmax": st.log_softmax,
    "gelu": st.gelu,
    "gated": lambda x, **rest: st.silu(x, up=x, **rest),
    "rope": lambda x, **rest: st.rope(x, COS, SIN, **rest),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_types_and_leading_axes_change_no_bit(name, layout):
    call = CALLS[name]
    for dtype in DTYPES:
        x = random((2, 1, 3, 5, 38), dtype)
        exact = np.stack([call(entry.astype(F32)) for entry in x.reshape(6, 5, 38)])
        exact = exact.reshape(x.shape)
        assert_same_bits(call(laid_out(x, layout)), exact.astype(dtype))
        assert_same_bits(call(x.swapaxes(0, 2), out_dtype="f32"), exact.swapaxes(0, 2))
        out = laid_out(np.zeros(x.shape, BF16), layout)
        assert call(x, out=out) is out
        assert_same_bits(out, exact.astype(BF16))
        x = laid_out(x, layout)
        assert_same_bits(call(x, out=x), exact.astype(dtype))
    assert call(np.empty((2, 0, 5, 38), F32)).shape == (2, 0, 5, 38)


def test_softmax_along_any_axis():
    x = random((3, 4, 5), F32)
    for axis in range(-3, 3):
        exact = np.exp(wide(x)) / np.exp(wide(x)).sum(axis, keepdims=True)
        np.testing.assert_allclose(st.softmax(x, axis), exact, rtol=1e-6)
        np.testing.assert_allclose(st.log_softmax(x, axis), np.log(exact), atol=1e-6)


def test_named_activations_and_halves_of_one_buffer():
    both = random((4, 2, 19), F32)
    gate, up = both[:, 0], both[:, 1]
    assert_same_bits(st.gelu(gate), st.activate(gate, "gelu"))
    assert_same_bits(st.gelu(gate, approximate="tanh"), st.activate(gate, "gelu_tanh"))
    expected = st.activate(gate, "silu") * up
    assert_same_bits(st.silu(gate, up=up, out=up), expected)
    assert st.activate(np.array(0, F32), "sigmoid") == 0.5


def test_tables_belong_to_the_batch_even_with_as_many_heads():
    x = random((3, 3, 4, 8), F32)
    positions = np.arange(24).reshape(4, 6).T[::2] * 100_003
    frequencies, scale = st.rope_frequencies(8, 500.0)
    cos, sin = st.rope_table(positions, frequencies, scale)
    angles = positions[..., None] * 500.0 ** -(np.arange(4) / 4)
    np.testing.assert_allclose(cos + 1j * sin, np.exp(1j * angles), atol=1e-7, rtol=0)
    exact = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles[:, None])
    np.testing.assert_allclose(st.rope(x, cos, sin), np.block([exact.real, exact.imag]), atol=1e-6)
    assert_same_bits(st.rope(x, cos[:, None], sin[:, None]), st.rope(x, cos, sin))
    assert_same_bits(st.rope_table(positions[0].tolist(), frequencies)[1], sin[0])


X = np.ones((2, 3, 8), F32)
TABLE = np.ones((3, 4), F32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: st.softmax(X.astype(np.float64)), TypeError, "x is float64"),
        (lambda: st.softmax(X, 3), ValueError, "axis is 3"),
        (lambda: st.softmax(X, out=np.ones((3, 2, 8), F32)), ValueError, r"expected \[2, 3, 8\]"),
        (lambda: st.softmax(X, out=X[::-1]), ValueError, "out overlaps x"),
        (lambda: st.softmax(X, out=[X]), ValueError, r"out\[0\] has shape"),
        (lambda: st.softmax(X, out=X, out_dtype="bf16"), TypeError, "expected out_dtype"),
        (lambda: st.rms_norm(np.array(1, F32)), ValueError, "at least 1 dimension"),
        (lambda: st.rms_norm(X, TABLE[0]), ValueError, "weight has 4 elements; expected 8"),
        (lambda: st.layer_norm(X, bias=TABLE), ValueError, "bias has shape"),
        (lambda: st.activate(X, "swish"), ValueError, "'swish'; expected one of none, silu"),
        (lambda: st.gelu(X, approximate="yes"), ValueError, "approximate is 'yes'"),
        (lambda: st.silu(X, up=X[0]), ValueError, r"up has shape \[3, 8\]"),
        (lambda: st.rope(X, TABLE[:2], TABLE[:2]), ValueError, r"cos has shape \[2, 4\]"),
        (lambda: st.rope(X, X, X), ValueError, "one for each pair"),
        (lambda: st.rope(X, TABLE, TABLE[:, :2]), ValueError, "sin is"),
        (lambda: st.rope_table([True], [1.0]), TypeError, "positions is bool"),
        (lambda: st.rope_frequencies(8, rope_type="ntk"), ValueError, "rope_type is 'ntk'"),
        (lambda: st.rope_frequencies(8, rope_type="linear"), ValueError, "factor is missing"),
        (lambda: st.rope_frequencies(8, float("nan")), ValueError, "rope_theta is nan"),
    ],
)
def test_errors_name_the_cause(call, error, message):
    with pytest.raises(error, match=message):
        call()
    assert np.all(X == 1)
