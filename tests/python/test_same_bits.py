"""An element's bits depend on its operands and on nothing about the call."""

import numpy as np
import pytest
from support import (
    BF16,
    F32,
    LAYOUTS,
    TYPE_PAIRS,
    assert_same_bits,
    laid_out,
    random,
)

import slantile as st

M, K, N = 70, 777, 150


@pytest.fixture(params=TYPE_PAIRS, ids=lambda pair: f"{pair[0]}-{pair[1]}")
def operands(request):
    return random((M, K), request.param[0], 1), random((K, N), request.param[1], 2)


def product(a, b, **options):
    # A 16-bit result would round most differences away.
    return st.matmul(a, b, out_dtype=F32, **options)


def test_other_rows_and_columns(isa, operands):
    a, b = operands
    whole = product(a, b)
    for rows in (1, 2, 5, 16, 17):
        assert_same_bits(product(a[3 : 3 + rows], b), whole[3 : 3 + rows])
    assert_same_bits(product(a, b[:, 7]), whole[:, 7])
    assert_same_bits(product(a.reshape(7, 10, K), b), whole.reshape(7, 10, N))


@pytest.mark.parametrize("rows", [1, M])
def test_layouts_and_packing(isa, operands, rows):
    a, b = operands[0][:rows], operands[1]
    expected = product(a, b)
    for layout in LAYOUTS:
        assert_same_bits(product(laid_out(a, layout), laid_out(b, layout)), expected)
    for blocked in (st.pack(b), st.to_nz(b), st.to_nz(b.T).T):
        assert_same_bits(product(a, blocked), expected)
    for blocked in (st.to_nz(a), st.to_nz(a.T).T):
        assert_same_bits(product(blocked, b), expected)


@pytest.mark.parametrize("shape", [(1, 56, 444), (2, 1500, 700), (200, 300, 260)])
def test_threads_and_every_candidate_plan(isa, shape):
    m, k, n = shape
    a, b = random((m, k), seed=1), random((k, n), seed=2)
    st.set_num_threads(1)
    expected = product(a, b)
    st.set_num_threads(6)
    for plan in (None, *st.candidates(m=m, k=k, n=n)):
        assert_same_bits(product(a, b, plan=plan), expected)


def test_instruction_sets_of_the_fma_family(isa, operands):
    if isa == "amx":
        pytest.skip(f"{isa} is a family of its own")
    a, b = operands
    options = {"bias": random(N, BF16), "alpha": 0.3}
    result, total = product(a, b, **options), st.dot(a.ravel(), a.ravel())
    st.set_isa("portable")
    assert_same_bits(result, product(a, b, **options))
    assert total == st.dot(a.ravel(), a.ravel())


def test_masked_and_grouped_entry_points(isa, operands):
    a, b = operands
    expected = product(a, b)
    assert_same_bits(st.masked_bmm(a[None], b, out_dtype=F32)[0], expected)
    weights = np.broadcast_to(b, (3, K, N))
    assert_same_bits(st.grouped_matmul(a, weights, [1, 0, M - 1], out_dtype=F32), expected)
