"""Messages over a torch.distributed process group. Gloo moves them on a thread of its own."""

import os
import time
import weakref
from collections import deque
from datetime import timedelta
from typing import Any

import torch

# Keeps our messages apart from the program's own sends and receives on the same group.
_TAG = 0x51A27113
# Gloo counts whole milliseconds, takes 0 for its default, and overflows on centuries.
_SHORTEST_WAIT, _LONGEST_WAIT = 2e-3, 1e9

_Messages = list[tuple[int, memoryview]]


class TorchTransport:
    def __init__(self, group: Any) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._group = weakref.proxy(group)  # the group owns this, through the cache
        self._has_one_core = hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == 1
        self._rounds: deque[list[Any]] = deque()

    def start(self, receives: _Messages, sends: _Messages) -> None:
        """Begins a round."""
        # Gloo sends nothing until it hears of the receive, so that news should not queue behind our
        # data. But on one core, the data that it calls for would wake gloo's thread while our send
        # holds the connection's lock, and that thread spins on the lock for a whole time slice.
        order = [(self._group.recv, receives), (self._group.send, sends)]
        works = [
            post([torch.frombuffer(memory, dtype=torch.uint8)], peer, _TAG)
            for post, messages in (reversed(order) if self._has_one_core else order)
            for peer, memory in messages
        ]
        self._rounds.append(works)

    def finish(self, seconds: float) -> None:
        """Waits for the oldest round. Raises RuntimeError if a peer is lost or time runs out."""
        deadline = time.monotonic() + min(seconds, _LONGEST_WAIT)
        for work in self._rounds.popleft():
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), _SHORTEST_WAIT)))
