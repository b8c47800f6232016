"""Small values and errors that ranks tell each other, with the operators' checks and timeout."""

import json
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from slantile.dist._groups import resolve

_Result = TypeVar("_Result")

_ROW_BYTES = 256
# An error of another class reaches the other ranks as the last of these.
_ERRORS = (TypeError, MemoryError, OSError, ValueError)


def host_id() -> str:
    """Equal for processes under one kernel, and so with the same cores and file numbers."""
    boot = Path("/proc/sys/kernel/random/boot_id")
    return socket.gethostname() + (boot.read_text() if boot.exists() else "")


class Exchange:
    """Every rank calls the same methods in the same order."""

    def __init__(self, group: Any, timeout: float) -> None:
        self.core, self.timeout = resolve(group, timeout), timeout
        self.rank: int = self.core.rank
        self._group = group  # The core's transport does not keep it alive.

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order. It travels as JSON."""
        line = json.dumps(value, separators=(",", ":")).encode()
        padded = line + b" " * (-(len(line) + 1) % _ROW_BYTES) + b"\n"
        rows = np.frombuffer(padded, np.float32).reshape(-1, _ROW_BYTES // 4)
        # With no columns to multiply by, the operator only gathers.
        _, gathered = self.core.all_gather_matmul(
            rows, rows[:0].T, None, 1, None, None, self.timeout, None, True
        )
        return [json.loads(each) for each in gathered.tobytes().splitlines()]

    def on_all_ranks(self, work: Callable[[], _Result]) -> _Result:
        """Returns `work()`. If that raises on any rank, every rank raises."""
        try:
            result = work()
        except Exception as error:
            kind = next((i for i, each in enumerate(_ERRORS) if isinstance(error, each)), -1)
            self.all_gather([kind, str(error) or repr(error)])
            raise
        for rank, failure in enumerate(self.all_gather(None)):
            if failure:
                raise _ERRORS[failure[0]](f"on rank {rank}, {failure[1]}")
        return result
