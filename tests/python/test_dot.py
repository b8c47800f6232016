import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as some
from support import DTYPES, F32, laid_out, layouts, random, seeds, wide

import slantile as st


@given(
    n=some.integers(0, 300) | some.sampled_from([4097, 70001]),
    types=some.tuples(some.sampled_from(DTYPES), some.sampled_from(DTYPES)),
    layout=some.tuples(layouts, layouts),
    threads=some.integers(1, 4),
    seed=seeds,
)
def test_is_accurate_whatever_the_strides_and_threads(isa, n, types, layout, threads, seed):
    x, y = random(n, types[0], seed), random(n, types[1], seed + 1)
    st.set_num_threads(1)
    result = st.dot(x, y)
    assert type(result) is float
    assert result == float(np.float32(result))
    assert abs(result - wide(x) @ wide(y)) <= 1e-6 * (abs(wide(x)) @ abs(wide(y)))
    st.set_num_threads(threads)
    assert st.dot(laid_out(x, layout[0]), laid_out(y, layout[1])) == result


def test_a_long_sum_does_not_stall():
    ones = np.broadcast_to(np.float32(1), 2**29)
    assert st.dot(ones, ones) == 2**29


def test_bad_arguments():
    with pytest.raises(ValueError, match="4"):
        st.dot(np.ones(3, F32), np.ones(4, F32))
    with pytest.raises(ValueError, match=r"y has shape \[1, 3\]"):
        st.dot(np.ones(3, F32), np.ones((1, 3), F32))
    with pytest.raises(TypeError, match="float64"):
        st.dot(np.ones(3), np.ones(3))
