import copy
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from support import (
    BF16,
    DTYPES,
    F16,
    F32,
    TYPE_PAIRS,
    assert_product,
    assert_rounded_sum,
    assert_same_bits,
    laid_out,
    layouts,
    random,
    seeds,
    sizes,
    wide,
)

import slantile as st


@given(
    shape=some.tuples(sizes, sizes, sizes),
    types=some.sampled_from(TYPE_PAIRS),
    out_dtype=some.sampled_from(DTYPES),
    bias_dtype=some.sampled_from([None, *DTYPES]),
    layout=some.tuples(layouts, layouts, layouts, layouts),
    alpha=some.sampled_from([1.0, 0.0, -0.375]),
    beta=some.sampled_from([0.0, 1.0, 2.5]),
    seed=seeds,
)
def test_agrees_with_float64(isa, shape, types, out_dtype, bias_dtype, layout, alpha, beta, seed):
    m, k, n = shape
    rng = np.random.default_rng(seed)
    a = laid_out(random((m, k), types[0], rng), layout[0])
    b = laid_out(random((k, n), types[1], rng), layout[1])
    out = laid_out(random((m, n), out_dtype, rng), layout[2])
    bias = None if bias_dtype is None else laid_out(random(n, bias_dtype, rng), layout[3])
    shift = 0 if bias is None else wide(bias)
    exact = alpha * (wide(a) @ wide(b)) + shift + beta * wide(out)
    magnitude = abs(alpha) * (abs(wide(a)) @ abs(wide(b))) + abs(shift) + abs(beta * wide(out))

    assert st.matmul(a, b, bias=bias, alpha=alpha, beta=beta, out=out) is out
    assert_rounded_sum(out, exact, magnitude, k)


@given(
    shapes=mutually_broadcastable_shapes(
        signature=np.matmul.signature, min_side=0, max_side=4, max_dims=3
    ),
    layout=some.tuples(layouts, layouts),
)
def test_shapes_follow_numpy(shapes, layout):
    a = laid_out(random(shapes.input_shapes[0], seed=1), layout[0])
    b = laid_out(random(shapes.input_shapes[1], seed=2), layout[1])
    result = st.matmul(a, b)
    assert_product(result, a, b)
    assert_same_bits(st.matmul(a, b, out=np.empty(shapes.result_shape, BF16)), result)


def test_two_vectors_give_a_scalar():
    result = st.matmul(np.ones(3, F32), np.ones(3, F32))
    assert type(result) is np.float32
    assert result == 3


@pytest.mark.parametrize("name", ["float16", "f16", np.float16, F16])
def test_out_dtype_spellings(name):
    assert st.matmul(random((2, 2)), random((2, 2)), out_dtype=name).dtype == F16


def test_lists_of_matrices():
    a, b = random((3, 4, 5)), random((3, 5, 6), seed=1)
    expected = st.matmul(a, b)
    assert_same_bits(st.matmul(a, list(b)), expected)
    assert_same_bits(st.matmul(a, st.pack(b)), expected)
    assert_same_bits(np.stack(st.matmul(list(a), b)), expected)


def test_zero_beta_does_not_read_out(isa):
    a, b = random((37, 19)), random((19, 45), seed=1)
    assert_product(st.matmul(a, b, out=np.full((37, 45), np.nan, BF16)), a, b)


def test_zero_alpha_does_not_read_the_operands(isa):
    nan = np.full((5, 5), np.nan, BF16)
    assert (st.matmul(nan, nan, alpha=0, bias=np.ones(5, F32)) == 1).all()


def test_zero_depth(isa):
    a, b, out = np.empty((3, 0), F32), np.empty((0, 3), F32), np.full((3, 3), 7, F32)
    assert (st.matmul(a, b, beta=1, out=out) == 7).all()
    assert (st.matmul(a, b, out=out) == 0).all()


def test_sums_in_float32(isa):
    a = np.full((1, 4096), 256, F16)
    b = np.repeat(np.array([256, -256], F16), 2048)
    assert st.matmul(a, b)[0] == 0


def test_nan_reaches_only_its_own_outputs(isa):
    a, b = random((20, 33)), random((33, 50), seed=1)
    a[3, 32], b[0, 49] = np.nan, np.nan
    expected = np.zeros((20, 50), bool)
    expected[3, :] = expected[:, 49] = True
    np.testing.assert_array_equal(np.isnan(st.matmul(a, b)), expected)


def test_disjoint_slices_of_one_buffer_are_legal():
    buffer = random((8, 24))
    a, b, out = buffer[:, :8], buffer[:, 8:16], buffer[:, 16:]
    assert_product(st.matmul(a, b, out=out), a, b)


def ones(*shape, dtype=F32):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("error", "message", "changes"),
    [
        (ValueError, "5", {"b": ones(5, 4)}),
        (ValueError, "a has shape", {"a": ones()}),
        (ValueError, "out", {"a": ones(3, 3)}),
        (ValueError, r"out has shape \[2, 4\]; expected .*\[4\]", {"a": ones(3)}),
        (ValueError, "batch", {"a": ones(2, 2, 3), "b": ones(3, 3, 4)}),
        (ValueError, "bias", {"bias": ones(3)}),
        (ValueError, "bias has shape", {"bias": ones(1, 4)}),
        (ValueError, "beta", {"beta": 1, "out": None}),
        (TypeError, "float64", {"a": ones(2, 3, dtype=float)}),
        (TypeError, "complex64", {"b": ones(3, 4, dtype=np.complex64)}),
        (TypeError, "bfloat16", {"a": ones(2, 3, dtype=BF16), "b": ones(3, 4, dtype=F16)}),
        (TypeError, "b is of type NoneType", {"b": None}),
        (TypeError, r"a\[0\] is of type list", {"a": [[1.0, 2.0, 3.0]]}),
        (TypeError, "out_dtype", {"out_dtype": "bfloat16"}),
        (TypeError, "out_dtype is 'fp7'", {"out_dtype": "fp7"}),
        (TypeError, "int32", {"out_dtype": "int32", "out": None}),
        (TypeError, "plan is of type str", {"plan": "fast"}),
    ],
)
def test_bad_arguments_are_named_and_write_nothing(error, message, changes):
    out = np.full((2, 4), 7, F32)
    with pytest.raises(error, match=message):
        st.matmul(**{"a": ones(2, 3), "b": ones(3, 4), "out": out} | changes)
    assert (out == 7).all()


def test_out_may_not_overlap_an_input_or_itself():
    c = ones(4, 4)
    with pytest.raises(ValueError, match="overlap"):
        st.matmul(c, c, out=c)
    with pytest.raises(ValueError, match="overlap"):
        st.matmul(ones(4, 4), ones(4, 4), out=np.lib.stride_tricks.as_strided(c, strides=(0, 4)))
    assert (c == 1).all()


def test_result_too_large_for_memory():
    column = np.broadcast_to(np.float32(1), (2**29, 1))
    with pytest.raises(MemoryError):
        st.matmul(column, column.T)


@given(rows=sizes, cols=sizes, dtype=some.sampled_from([BF16, F16]), layout=layouts)
def test_nz_layout(rows, cols, dtype, layout):
    x = laid_out(random((rows, cols), dtype), layout)
    padded = np.zeros((-(-rows // 16) * 16, -(-cols // 16) * 16), dtype)
    padded[:rows, :cols] = x
    z = st.to_nz(x)
    assert (z.shape, z.T.shape, z.dtype) == ((rows, cols), (cols, rows), dtype.name)
    assert_same_bits(z.data, padded.reshape(len(padded), padded.shape[1] // 16, 16).swapaxes(0, 1))
    assert_same_bits(st.from_nz(z), x)
    assert_same_bits(st.from_nz(z.T), x.T)


@given(m=sizes, layout=layouts)
def test_nz_matrix_wraps_any_memory_and_ignores_its_padding(isa, m, layout):
    a, b = random((m, 21)), random((21, 37), seed=1)
    data = st.to_nz(b).data
    data[:, 21:], data[-1, :, 5:] = np.nan, np.nan
    z = st.NzMatrix(laid_out(data, layout), b.shape)
    assert_same_bits(st.matmul(a, z), st.matmul(a, b))
    assert_same_bits(st.matmul(z.T, a.T), st.matmul(b.T, a.T))


def test_bad_blocked_matrices():
    data = np.zeros((2, 16, 16), BF16)
    with pytest.raises(ValueError, match=r"expected \[3, 16, 16\]"):
        st.NzMatrix(data, (16, 33))
    with pytest.raises(ValueError, match="-1"):
        st.NzMatrix(data, (-1, 32))
    with pytest.raises(TypeError, match="out is stored in blocks"):
        st.matmul(random((16, 2)), random((2, 32)), out=st.NzMatrix(data, (16, 32)))
    with pytest.raises(TypeError, match="plain array"):
        st.from_nz(data[0])


@pytest.mark.parametrize("block", [st.pack, st.to_nz, lambda b: st.to_nz(b.T).T])
def test_blocked_matrices_are_copies_that_pickle(block):
    a, b = random((3, 20)), random((20, 18), seed=1)
    expected, blocked = st.matmul(a, b), block(b)
    b[...] = 0
    assert "shape=(20, 18), dtype='bfloat16'" in repr(blocked)
    for version in (blocked, copy.deepcopy(blocked), pickle.loads(pickle.dumps(blocked))):
        assert_same_bits(st.matmul(a, version), expected)
