"""Messages over a torch.distributed process group. Gloo moves them on a thread of its own."""

import contextlib
import os
import sys
import time
import weakref
from collections import deque
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch

# Keeps our messages apart from the program's own sends and receives on the same group.
_TAG = 0x51A27113
# Gloo counts whole milliseconds, takes 0 for its default, and overflows on centuries.
_SHORTEST_WAIT, _LONGEST_WAIT = 2e-3, 1e9

_Messages = list[tuple[int, memoryview]]


def _gloo_threads_on_our_core() -> list[int]:
    """Gloo's I/O threads spin while another thread holds a connection's lock. On a single core, one
    that wakes during our send takes the core from it, and spins for a whole time slice."""
    if sys.platform != "linux" or len(os.sched_getaffinity(0)) > 1:
        return []
    threads = []
    for task in Path("/proc/self/task").glob("*"):
        with contextlib.suppress(OSError):  # the thread has just ended
            is_gloos = (task / "comm").read_bytes() == b"gloo_tcp_loop\n"
            if is_gloos and os.sched_getscheduler(int(task.name)) == os.SCHED_OTHER:
                threads.append(int(task.name))
    return threads


def _set_policy(threads: list[int], *, patient: bool) -> None:
    """A batch thread has the same share of the core, but does not take it on waking."""
    for thread in threads:
        with contextlib.suppress(OSError):
            # Once its group has gone, the number may be another process's.
            if os.access(f"/proc/self/task/{thread}", os.F_OK):
                policy = os.SCHED_BATCH if patient else os.SCHED_OTHER
                os.sched_setscheduler(thread, policy, os.sched_param(0))


class TorchTransport:
    def __init__(self, group: Any) -> None:
        self.rank: int = group.rank()
        self.size: int = group.size()
        self._group = weakref.proxy(group)  # the group owns this, through the cache
        self._rivals = _gloo_threads_on_our_core()
        self._rounds: deque[list[Any]] = deque()

    def start(self, receives: _Messages, sends: _Messages) -> None:
        """Begins a round. Receives come first: gloo sends nothing until it hears of one."""
        order = (self._group.recv, receives), (self._group.send, sends)
        _set_policy(self._rivals, patient=True)
        try:
            works = [
                post([torch.frombuffer(memory, dtype=torch.uint8)], peer, _TAG)
                for post, messages in order
                for peer, memory in messages
            ]
        finally:
            _set_policy(self._rivals, patient=False)
        self._rounds.append(works)

    def finish(self, seconds: float) -> None:
        """Waits for the oldest round. Raises RuntimeError if a peer is lost or time runs out."""
        deadline = time.monotonic() + min(seconds, _LONGEST_WAIT)
        for work in self._rounds.popleft():
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), _SHORTEST_WAIT)))
