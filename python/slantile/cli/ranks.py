"""Runs a command under mpirun or torchrun. Rank 0 runs it, and the others lend it their cores."""

import argparse
import contextlib
import importlib
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import slantile as st
from slantile.cli import model_common
from slantile.dist._exchange import Exchange, host_id
from slantile.dist._launch import under_torchrun
from slantile.llm.leading import Leader, follow

# The ranks' first meeting, at which rank 0 tells the timeout that its options give.
_MEETING_SECONDS = 300
# A launcher passes SIGTERM to every rank. The others give a server this long to finish its replies.
_DRAIN_SECONDS = 15


def _join() -> tuple[Any, Callable[[], None]]:
    """The group of all ranks, and how to leave it. That waits for all, so it is not automatic."""
    if under_torchrun():
        distributed = importlib.import_module("torch.distributed")
        distributed.init_process_group("gloo")
        return distributed.group.WORLD, distributed.destroy_process_group
    importlib.import_module("mpi4py").rc.finalize = False
    mpi = importlib.import_module("mpi4py.MPI")
    return mpi.COMM_WORLD, mpi.Finalize


def _share_cores(exchange: Exchange) -> None:
    """Divides the default threads among the ranks that may run on the same cores."""
    host, cores = host_id(), os.sched_getaffinity(0)
    places = exchange.all_gather([host, list(cores)])
    sharing = sum(other == host and not cores.isdisjoint(theirs) for other, theirs in places)
    if not (os.environ.get("SLANTILE_NUM_THREADS") or os.environ.get("OMP_NUM_THREADS")):
        st.set_num_threads(max(st.get_num_threads() // sharing, 1))
    model_common.hosts = len({other for other, _ in places})


def _interrupt() -> None:
    """Ends a wait for input or for requests, as Ctrl-C would."""
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


@contextlib.contextmanager
def _leading(group: Any, timeout: float, leave: Callable[[], None]) -> Iterator[None]:
    leader = model_common.leader = Leader(group, timeout, on_loss=_interrupt)
    try:
        yield
    except KeyboardInterrupt:
        # The ranks may be out of step, so there is no orderly end. The launcher stops the others.
        leader.stop(0.5)
        if leader.failure:
            raise leader.failure from None
        raise
    except BaseException:
        with contextlib.suppress(st.dist.CommunicationError):
            leader.close()
            leave()
        raise
    leader.close()
    leave()


def run(command: str, parse: Callable[[], argparse.Namespace]) -> int:
    """Only rank 0 calls `parse`, so that help and errors are printed once."""
    group, leave = _join()
    exchange = Exchange(group, _MEETING_SECONDS)
    _share_cores(exchange)
    if exchange.rank > 0:
        if command == "serve":
            signal.signal(signal.SIGTERM, lambda *_: signal.alarm(_DRAIN_SECONDS))
        if (timeout := exchange.all_gather(None)[0]) is not None:
            follow(group, timeout)
        leave()
        return 0
    try:
        args = parse()
    except BaseException:
        exchange.all_gather(None)
        leave()
        raise
    exchange.all_gather(args.timeout)
    with _leading(group, args.timeout, leave):
        status: int = args.run(args)
    return status
