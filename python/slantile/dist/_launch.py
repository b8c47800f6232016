"""Tells whether mpirun or torchrun started this process as one of several ranks."""

import os

# The variables for a process's rank and for the number of ranks: torchrun's, Open MPI's, MPICH's.
_TORCHRUN = "RANK", "WORLD_SIZE"
_MPIRUN = ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"), ("PMI_RANK", "PMI_SIZE")


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def launched_rank() -> int | None:
    """Returns this process's rank if a launcher started it as one of several, or else None."""
    for rank, size in (_TORCHRUN,) if under_torchrun() else _MPIRUN:
        if int(os.environ.get(size, 1)) > 1:
            return int(os.environ[rank])
    return None
