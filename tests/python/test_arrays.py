"""NumPy arrays and DLPack producers as arguments and results."""

import sys
import types

import numpy as np
import pytest
from support import DTYPES, F32, assert_product, assert_same_bits, random

import slantile as st


class Foreign:
    """An array of some other library: all that it offers is DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __array_namespace__(self):
        return types.SimpleNamespace(from_dlpack=lambda x: Foreign(np.from_dlpack(x)))


class Unversioned:
    """A producer from before DLPack 1.0, whose library cannot import arrays."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_foreign_byte_order(dtype):
    a, b = random((5, 7), dtype), random((7, 3), dtype, 1)
    swapped = a.T.copy().view(f"u{dtype.itemsize}").byteswap().view(dtype.newbyteorder()).T
    assert_same_bits(st.matmul(swapped, b), st.matmul(a, b))
    with pytest.raises(TypeError, match="out has a foreign byte order"):
        st.matmul(a, b, out=np.empty((5, 3), dtype.newbyteorder()))


def test_read_only_and_broadcast_arrays():
    a, b = np.broadcast_to(random(7), (5, 7)), np.broadcast_to(random((7, 1), seed=1), (7, 3))
    assert_product(st.matmul(a, b), a, b)
    out = np.zeros((5, 3), F32)
    out.flags.writeable = False
    with pytest.raises(ValueError, match="out is read-only"):
        st.matmul(a, b, out=out)


def test_strides_that_are_no_multiple_of_the_element():
    records = np.zeros((6, 6), [("tag", np.uint8), ("value", F32)])
    records["value"] = random((6, 6), F32)
    x = records["value"]
    assert_product(st.matmul(x, x), x, x)


def test_a_masked_array_is_not_taken_for_its_data():
    with pytest.raises(TypeError, match="masked array"):
        st.matmul(np.ma.masked_less(random((2, 2), F32), 0), random((2, 2), F32))


def test_result_is_of_the_first_arguments_library():
    a, b = random((5, 14), F32)[::-1, ::2], random((7, 3), F32, 1)
    expected = st.matmul(a, b)
    assert_same_bits(st.matmul(Foreign(a), b).array, expected)
    assert_same_bits(st.matmul(a, Foreign(b)), expected)
    assert_same_bits(st.matmul(Unversioned(a), Unversioned(b)), expected)
    assert_same_bits(st.matmul(Foreign(a[0]), b).array, expected[0])
    assert_same_bits(st.from_nz(st.to_nz(Foreign(b))).array, b)


def test_dlpack_output_must_be_declared_writable():
    x, out = np.ones((2, 2), F32), Foreign(np.zeros((2, 2), F32))
    assert st.matmul(x, x, out=out) is out
    assert (out.array == 2).all()
    with pytest.raises(ValueError, match="writable"):
        st.matmul(x, x, out=Unversioned(out.array))
    out.array.flags.writeable = False
    with pytest.raises(ValueError, match="writable"):
        st.matmul(x, x, out=out)


def test_calls_hold_on_to_nothing():
    x = np.ones((2, 2), F32)
    before = sys.getrefcount(x)
    for operand in (x, Foreign(x), Unversioned(x), [x]):
        st.matmul(operand, x, bias=x[0])
        with pytest.raises(ValueError, match="bias"):
            st.matmul(operand, x, bias=x)
    del operand
    assert sys.getrefcount(x) == before
    result, fresh = st.matmul(x, x), np.empty(1)
    assert sys.getrefcount(result) == sys.getrefcount(fresh)
