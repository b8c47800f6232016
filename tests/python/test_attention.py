import numpy as np
import pytest
import torch
from support import BF16, F32, TYPE_PAIRS, assert_same_bits, random

import slantile as st

sdpa = torch.nn.functional.scaled_dot_product_attention


def operands(q_type=F32, kv_type=F32, queries=70, keys=300):
    q = random((2, 6, queries, 32), q_type, seed=1)
    return q, random((2, 2, keys, 32), kv_type, seed=2), random((2, 2, keys, 48), kv_type, seed=3)


def in_torch(arrays, dtype, visible):
    q, k, v = (torch.from_numpy(x.astype(np.float64)).to(dtype) for x in arrays)
    return sdpa(q, k, v, torch.from_numpy(visible), enable_gqa=True).double().numpy()


@pytest.mark.parametrize(("q_type", "kv_type"), TYPE_PAIRS)
def test_as_close_to_float64_as_torch(q_type, kv_type):
    arrays = operands(q_type, kv_type)
    valid = np.arange(300) >= np.array([[0], [111]])
    distance = np.arange(230, 300)[:, None] - np.arange(300)
    visible = valid[:, None, None] & (distance >= 0) & (distance < 280)
    exact = in_torch(arrays, torch.float64, visible)
    stock = in_torch(arrays, getattr(torch, q_type.name), visible)
    got = st.attention(*arrays, mask=valid, causal=True, window=280)
    assert got.dtype == q_type
    assert np.std(got.astype(np.float64) - exact) < 1.5 * np.std(stock - exact)
    assert_same_bits(st.attention(*arrays, mask=visible), got)


@pytest.mark.parametrize("dtype", [BF16, F32])
def test_a_prompt_in_chunks_or_token_by_token(dtype):
    q, k, v = operands(dtype, dtype, queries=300)
    whole = st.attention(q, k, v, causal=True)
    for start, end in [(0, 1), (1, 3), (3, 256), (256, 257), (257, 300)]:
        part = st.attention(q[:, :, start:end], k[:, :, :end], v[:, :, :end], causal=True)
        assert_same_bits(part, whole[:, :, start:end])


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8"])
def test_masks_of_any_type(dtype):
    arrays = operands(queries=5, keys=20)
    visible = np.random.default_rng(0).random((2, 1, 5, 20)) < 0.5
    limits = np.finfo(dtype) if dtype[0] == "f" else np.iinfo(dtype)
    mask = np.where(visible, np.array(limits.max, dtype), np.array(-0.0).astype(dtype))
    assert_same_bits(st.attention(*arrays, mask=mask), st.attention(*arrays, mask=visible))


def test_torch_views_and_an_output_in_another_layout():
    q, k, v = torch.randn(3, 2, 9, 4, 16, generator=torch.manual_seed(0)).transpose(2, 3)
    mask = [[1] * 9, [0] * 4 + [1] * 5]
    expected = st.attention(q.contiguous(), k.contiguous(), v.contiguous(), mask=mask)
    buffer = torch.empty(2, 9, 4, 16)
    st.attention(q, k, v, mask=torch.tensor(mask), out=buffer.transpose(1, 2))
    assert torch.equal(buffer.transpose(1, 2), expected)
    assert torch.equal(st.attention(q, k, v, mask=mask, out_dtype="bf16"), expected.bfloat16())


def test_many_keys_stay_accurate():
    q, k = np.zeros((1, 1, 1, 16), F32), np.zeros((1, 1, 2**17, 16), F32)
    np.testing.assert_allclose(st.attention(q, k, k + F32.type(0.1)), 0.1, rtol=1e-5)


def test_empty_sizes():
    q, k, v = operands()
    assert st.attention(q[:0], k[:0], v[:0]).shape == (0, 6, 70, 48)
    assert st.attention(q[:, :, :0], k, v).shape == (2, 6, 0, 48)
    assert not st.attention(q, k[:, :, :0], v[:, :, :0], mask=np.ones((2, 0), bool)).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": np.ones((6, 70, 32), F32)}, r"q has shape \[6, 70, 32\]"),
        ({"mask": np.ones((2, 70, 300), bool)}, r"mask has shape \[2, 70, 300\]"),
        ({"mask": np.ones((70, 300), bool)}, r"mask is \[70, 300\]; expected \[2, 300\]"),
        ({"mask": np.full((1, 1, 70, 300), -1e9)}, "additive"),
        ({"out": np.ones((2, 6, 70, 32), F32)}, r"out is \[2, 6, 70, 32\]"),
        ({"v": np.ones((2, 2, 300, 2000), F32)}, "at most 1024"),
    ],
)
def test_errors_name_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        st.attention(**dict(zip("qkv", operands(), strict=True)) | change)
