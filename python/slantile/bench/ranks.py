"""The ranks that mpirun or torchrun started, and their transport's own collectives."""

import atexit
import functools
import importlib
import os
from typing import Any, Protocol

import numpy as np

from slantile.bench.data import Array
from slantile.dist._launch import launched_rank, under_torchrun


class Ranks(Protocol):
    """Arrays are contiguous, and of float32 wherever they are added."""

    name: str
    group: Any

    def all_gather(self, part: Array, whole: Array) -> None: ...
    def reduce_scatter(self, whole: Array, part: Array) -> None: ...
    def all_reduce(self, whole: Array) -> None: ...
    def max_over_ranks(self, value: float) -> float:
        """Returns the maximum over all ranks, and so also acts as a barrier."""

    def ping_pong(self, token: Array) -> None:
        """Sends the token from rank 0 to rank 1 and back."""


class _Mpi:
    def __init__(self) -> None:
        self._mpi = importlib.import_module("mpi4py.MPI")
        self.name = self._mpi.get_vendor()[0]
        self.group = self._mpi.COMM_WORLD

    def all_gather(self, part: Array, whole: Array) -> None:
        self.group.Allgather(part, whole)

    def reduce_scatter(self, whole: Array, part: Array) -> None:
        # Open MPI's Reduce_scatter_block goes through one rank, and moves half as much again.
        self.group.Reduce_scatter(whole, part, [part.size] * self.group.size)

    def all_reduce(self, whole: Array) -> None:
        self.group.Allreduce(self._mpi.IN_PLACE, whole)

    def max_over_ranks(self, value: float) -> float:
        values = np.array([value], np.float64)
        self.group.Allreduce(self._mpi.IN_PLACE, values, self._mpi.MAX)
        return float(values[0])

    def ping_pong(self, token: Array) -> None:
        if self.group.rank == 0:
            self.group.Send(token, 1)
            self.group.Recv(token, 1)
        elif self.group.rank == 1:
            self.group.Recv(token, 0)
            self.group.Send(token, 0)


def _pin_to_cores() -> None:
    """mpirun binds its ranks; torchrun leaves them to compete. Gloo's threads inherit the cores."""
    cores = sorted(os.sched_getaffinity(0))
    count = int(os.environ["LOCAL_WORLD_SIZE"])
    if len(cores) >= count:
        own = np.array_split(cores, count)[int(os.environ["LOCAL_RANK"])]
        os.sched_setaffinity(0, own.tolist())


class _Gloo:
    name = "gloo"
    group = None

    def __init__(self) -> None:
        _pin_to_cores()
        self._tensor = importlib.import_module("torch").from_numpy
        self._dist = importlib.import_module("torch.distributed")
        self._dist.init_process_group("gloo")
        atexit.register(self._dist.destroy_process_group)

    def all_gather(self, part: Array, whole: Array) -> None:
        self._dist.all_gather_into_tensor(self._tensor(whole), self._tensor(part))

    def reduce_scatter(self, whole: Array, part: Array) -> None:
        self._dist.reduce_scatter_tensor(self._tensor(part), self._tensor(whole))

    def all_reduce(self, whole: Array) -> None:
        self._dist.all_reduce(self._tensor(whole))

    def max_over_ranks(self, value: float) -> float:
        values = np.array([value], np.float64)
        self._dist.all_reduce(self._tensor(values), self._dist.ReduceOp.MAX)
        return float(values[0])

    def ping_pong(self, token: Array) -> None:
        tensor = self._tensor(token)
        if self._dist.get_rank() == 0:
            self._dist.send(tensor, 1)
            self._dist.recv(tensor, 1)
        elif self._dist.get_rank() == 1:
            self._dist.recv(tensor, 0)
            self._dist.send(tensor, 0)


@functools.cache
def join() -> Ranks:
    if launched_rank() is None:
        raise ValueError("the dist suite needs two or more ranks: start it with mpirun or torchrun")
    return _Gloo() if under_torchrun() else _Mpi()
