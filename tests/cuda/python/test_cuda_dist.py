"""The tensor-parallel operators on CUDA tensors. Run as a script, this file is one rank."""

import contextlib
import os
import subprocess
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import emulator
import pytest
import torch
from tensors import DEVICE, assert_same, laid_out, normal, on_cpu
from torch import distributed

import slantile as st
from slantile.dist import _torch

NCCL_GROUPS = ("nccl", "cpu:gloo,cuda:nccl")
POST_TO_GLOO, NCCL_STREAM = distributed.batch_isend_irecv, ThreadPoolExecutor(1)


def check_operators(rank, size):
    for m, n in ((0, 8), (1, 9), (37, 16), *([(3000, 2048)] if DEVICE == "cuda" else [])):
        torch.manual_seed(m)
        shards = [normal(0 if r == 1 and m == 1 else m + r, 24) for r in range(size)]
        a, b, bias = normal(size, m, 24), normal(size, 24, n), normal(n)
        parts = [st.matmul(x, y, out_dtype="float32") for x, y in zip(a, b, strict=True)]
        total = sum(parts[1:], parts[0]) + bias
        for chunks in (None, 5):
            options = {"bias": bias, "chunks": chunks, "timeout": 120}
            own = laid_out(shards[rank], "col")
            result, whole = st.dist.all_gather_matmul(own, b[rank], return_gathered=True, **options)
            assert_same(whole, torch.cat(shards))
            assert_same(result, st.matmul(whole, b[rank], bias=bias))
            assert_same(st.dist.matmul_all_reduce(a[rank], b[rank], **options), total)
            block = st.dist.matmul_reduce_scatter(a[rank], b[rank], **options)
            assert_same(block, total.tensor_split(size)[rank])


def check_refusals(rank, size):
    a = normal(4, 4)
    with pytest.raises(ValueError, match="trace"):
        st.dist.matmul_all_reduce(a, a, trace=[] if rank == 0 else None)
    if size > 1:
        mine = on_cpu(a) if rank == 0 else a
        with pytest.raises(ValueError, match="disagree on the device"):
            st.dist.matmul_all_reduce(mine, mine)


def post_as_nccl(batch):
    """Gloo's messages never report that they are complete until a thread waits for them."""
    works = POST_TO_GLOO(batch)
    done = NCCL_STREAM.submit(lambda: [work.wait() for work in works])
    return [types.SimpleNamespace(is_completed=done.done, wait=done.result)]


def pretend(backend):
    """On the emulator, gloo stands in for NCCL, behind the same calls."""
    stream = types.SimpleNamespace(device=torch.device("cpu"))
    torch.cuda.current_stream = lambda _device=None: stream
    torch.cuda.device = contextlib.nullcontext
    distributed.batch_isend_irecv = post_as_nccl
    if backend != "gloo":
        _torch._backends = lambda _group: (
            {"cuda": "nccl"} | ({"cpu": "gloo"} if "gloo" in backend else {})
        )


def run_rank(backends, store, rank, size):
    if DEVICE == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())
    for index, backend in enumerate(backends.split()):
        if emulator.CORE:
            pretend(backend)
        address = f"file://{store}-{index}"
        distributed.init_process_group(
            "gloo" if emulator.CORE else backend, address, rank=rank, world_size=size
        )
        check_refusals(rank, size)
        with torch.inference_mode():
            st.dist.matmul_all_reduce(normal(64, 8), normal(8, 64))
        check_operators(rank, size)
        distributed.destroy_process_group()


def launch(backends, size, folder):
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [sys.executable, __file__, " ".join(backends), str(folder / "store")]
    ranks = [subprocess.Popen([*command, str(r), str(size)], env=environment) for r in range(size)]
    try:
        assert [rank.wait(600) for rank in ranks] == [0] * size
    finally:
        for rank in ranks:
            rank.kill()


def test_three_ranks_on_the_emulator(tmp_path):
    if not emulator.CORE:
        pytest.skip("for the emulator")
    launch(("gloo", *NCCL_GROUPS), 3, tmp_path)


@pytest.mark.gpu
def test_two_ranks_over_gloo(tmp_path):
    launch(["gloo"], 2, tmp_path)


@pytest.mark.gpu
def test_two_ranks_over_nccl(tmp_path):
    if torch.cuda.device_count() < 2:
        pytest.skip("NCCL refuses two ranks on one GPU")
    launch(NCCL_GROUPS, 2, tmp_path)


if __name__ == "__main__":
    run_rank(*sys.argv[1:3], *map(int, sys.argv[3:]))
