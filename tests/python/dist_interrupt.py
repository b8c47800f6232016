"""Two ranks. The first gets Ctrl-C while it waits for the second, which comes only after that.

Arguments: the transport, and a folder for what the first saw. Both must exit with status 0.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import slantile as st

transport, folder = sys.argv[1:]
seen = Path(folder, "seen")


def run_rank(rank, group):
    x = np.ones((2, 2), np.float32)
    st.dist.matmul_all_reduce(x, x, group)
    if rank == 1:
        deadline = time.monotonic() + 60
        while not seen.exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    start = time.monotonic()
    with pytest.raises(KeyboardInterrupt):
        st.dist.matmul_all_reduce(x, x, group)
    assert time.monotonic() - start < 50
    with pytest.raises(st.dist.CommunicationError) as caught:
        st.dist.matmul_all_reduce(x, x, group)
    seen.write_text(f"{time.monotonic() - start - 0.3:.3f} s later, {caught.value}")


if transport == "gloo":
    import torch.distributed as distributed

    child = os.fork()  # so that torch is imported once
    store = distributed.FileStore(f"{folder}/store", 2)
    distributed.init_process_group("gloo", store=store, rank=int(child == 0), world_size=2)
    run_rank(int(child == 0), None)
    if child == 0:
        time.sleep(0.05)  # Its connection closes while the other's Python is exiting.
        os._exit(0)
else:
    from mpi4py import MPI

    run_rank(MPI.COMM_WORLD.rank, MPI.COMM_WORLD)
