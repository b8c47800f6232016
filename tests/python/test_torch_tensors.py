"""torch tensors as arguments of the plain functions, and the two libraries in one process."""

import json
import sys

import numpy as np
import pytest
from support import DTYPES, assert_same_bits, random, run_script

import slantile as st

torch = pytest.importorskip("torch")


def as_tensor(array):
    return torch.from_numpy(array.astype(np.float32)).to(getattr(torch, array.dtype.name))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_tensors_give_the_bits_that_arrays_give(dtype):
    a, b, bias = random((2, 9, 40), dtype), random((11, 20), dtype, 1), random(11, dtype, 2)
    expected = st.matmul(a[:, 1:, ::2], b.T, bias=bias, out_dtype=torch.float32)
    left, right = as_tensor(a)[:, 1:, ::2], as_tensor(b).T
    for weights in (right, b.T, st.pack(right), st.to_nz(right)):
        result = st.matmul(left, weights, bias=as_tensor(bias), out_dtype="float32")
        assert_same_bits(result.numpy(), expected)
    assert st.matmul(left, right).dtype == left.dtype
    assert st.matmul(left[:, :0], right).shape == (2, 0, 11)
    assert torch.equal(st.from_nz(st.to_nz(right)), right)


def test_lazy_negation():
    x = torch.complex(torch.zeros(3, 3), torch.ones(3, 3)).conj().imag
    assert x.is_neg()
    assert (st.matmul(x, torch.ones(3, 2)) == -3).all()
    with pytest.raises(ValueError, match="out is a lazily negated"):
        st.matmul(torch.ones(3, 3), torch.ones(3, 3), out=x)


def freed(offset):
    view = torch.ones(5000)[offset : offset + 4].view(2, 2)
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize("offset", [0, 1, 4096])
def test_a_tensor_whose_storage_was_freed(offset):
    x = torch.ones(2, 2)
    for call in (lambda: st.matmul(freed(offset), x), lambda: st.matmul(x, x, out=freed(offset))):
        with pytest.raises(TypeError, match="memory"):
            call()


def test_a_result_with_many_axes():
    x = torch.ones(1, 2, 1, 2, 1, 2, 3, 3)
    assert torch.equal(st.matmul(x, x), x @ x)


def fake_tensor():
    with torch._subclasses.FakeTensorMode():
        return torch.ones(2, 2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.eye(2).to_sparse(),
        lambda: torch.eye(2).to_sparse_csr(),
        lambda: torch.eye(2, device="meta"),
        lambda: torch.eye(2, dtype=torch.complex64),
        lambda: torch.eye(2).to(torch.float8_e4m3fn),
        lambda: torch.nested.nested_tensor([torch.eye(2)]),
        lambda: torch.nested.nested_tensor([torch.eye(2)], layout=torch.jagged),
        fake_tensor,
    ],
    ids=["coo", "csr", "meta", "complex", "fp8", "nested", "jagged", "fake"],
)
def test_tensors_that_are_not_plain_numbers_in_memory(make):
    with pytest.raises(TypeError, match=r"^b [^\n]*$"):
        st.matmul(torch.eye(2), make())


def test_gradients_are_never_dropped_silently():
    weight = torch.ones(2, 2, requires_grad=True)
    with pytest.raises(ValueError, match="b requires grad"):
        st.matmul(torch.ones(2, 2), weight)
    with torch.no_grad():
        assert (st.matmul(weight, weight) == 2).all()
    assert st.pack(weight).shape == (2, 2)


@pytest.mark.parametrize(
    "write",
    [
        lambda x, out: st.matmul(x, x, out=out),
        lambda x, out: st.masked_bmm([x], x, out=[out]),
        lambda x, out: st.grouped_matmul(x, x[None], torch.tensor([2]), out=out),
    ],
)
def test_autograd_learns_that_out_was_written(write):
    saved = torch.ones(2, 2)
    loss = (torch.ones(2, 2, requires_grad=True) * saved).sum()
    write(torch.ones(2, 2), saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_out_that_shares_memory_until_written():
    original = torch.zeros(2, 2)
    st.matmul(torch.ones(2, 2), torch.ones(2, 2), out=torch._lazy_clone(original))
    assert not original.any()


def test_inference_mode_and_another_default_device():
    with torch.inference_mode():
        x, out = torch.ones(2, 2), torch.empty(2, 2)
        with torch.device("meta"):
            assert torch.equal(st.matmul(x, x), st.matmul(x, x, out=out))


def test_result_too_large_for_memory():
    column = torch.ones(1).expand(2**29, 1)
    with pytest.raises(MemoryError):
        st.matmul(column, column.T)


NEIGHBOURS = """
    import hashlib, json, os, sys
    for name in os.environ["IMPORT_ORDER"].split():
        __import__(name)
    import numpy as np, torch

    torch.set_num_threads(2)
    x = np.random.default_rng(0).standard_normal((300, 300), np.float32)
    t = torch.from_numpy(x)
    results = (x @ x, x[0] @ x[1], (t @ t).numpy(), torch.dot(t[0], t[1]).numpy())
    torch.nn.functional.layer_norm(t, (300,))
    before = len(os.listdir("/proc/self/task"))
    if st := sys.modules.get("slantile"):
        for _ in range(20):
            torch.nn.functional.layer_norm(st.matmul(t, t), (300,))
    print(json.dumps({
        "results": [hashlib.sha256(result.tobytes()).hexdigest() for result in results],
        "new_threads": len(os.listdir("/proc/self/task")) - before,
    }))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_neighbours_keep_their_results_and_share_their_workers():
    """A second pool of workers would spin against torch's, and slow both."""

    def report(order):
        return json.loads(run_script(NEIGHBOURS, IMPORT_ORDER=order, SLANTILE_NUM_THREADS=2))

    alone = report("numpy torch")
    assert report("slantile numpy torch") == alone
    assert report("torch numpy slantile") == alone


def test_torch_without_the_c_exchange():
    script = """
        import torch, slantile as st
        torch.Tensor.__dlpack_c_exchange_api__ = None
        x, out = torch.ones(2, 2, dtype=torch.bfloat16), torch.empty(2, 2)
        print(st.matmul(x, x).tolist(), st.matmul(x, x, out=out).tolist())
    """
    assert run_script(script) == "[[2.0, 2.0], [2.0, 2.0]] [[2.0, 2.0], [2.0, 2.0]]"
