"""Runs the scheduler on a thread of its own, and hands its tokens to the event loop."""

import asyncio
import contextlib
import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from slantile.llm.scheduler import Scheduler
from slantile.llm.sequence import Reply, Sequence
from slantile.server.requests import ApiError, Request

# Sending a chunk takes a core from the decoder. So a stream's tokens are sent at intervals, in
# seconds, which grow with the number of streams. The first token and the last go at once.
_SHORTEST_INTERVAL, _INTERVAL_PER_STREAM, _LONGEST_INTERVAL = 0.05, 0.01, 0.15

# A choice's index and next piece, or what ends the request early.
Events = asyncio.Queue[tuple[int, Reply] | Exception]


class _Listener(NamedTuple):
    events: Events
    choice: int
    is_stream: bool


def _deliver(mail: list[tuple[Events, tuple[int, Reply] | Exception]]) -> None:
    for events, event in mail:
        events.put_nowait(event)


class Engine:
    """Only its thread touches the scheduler. The public methods are for the event loop's."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._listeners: dict[Sequence, _Listener] = {}
        self._started: set[Sequence] = set()
        self._unsent: set[Sequence] = set()
        self._thread = threading.Thread(target=self._run, name="slantile-engine", daemon=True)
        self._is_closed = False

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def close(self) -> None:
        """Ends every request with an error, and then the thread."""
        self._is_closed = True
        self._calls.put(None)

    def join(self) -> None:
        self._thread.join()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive() and not self._is_closed

    @contextlib.contextmanager
    def running(self, request: Request) -> Iterator[Events]:
        """Runs a request until the block is left."""
        if not self.is_alive:
            raise ApiError("the server is shutting down", status=503)
        events = Events()
        self._calls.put(functools.partial(self._add, request, events))
        try:
            yield events
        finally:
            self._calls.put(functools.partial(self._cancel, request))

    def _add(self, request: Request, events: Events) -> None:
        for index, sequence in enumerate(request.sequences):
            self._listeners[sequence] = _Listener(events, index, request.stream)
            self._scheduler.add(sequence)

    def _forget(self, sequence: Sequence) -> None:
        del self._listeners[sequence]
        self._started.discard(sequence)
        self._unsent.discard(sequence)

    def _cancel(self, request: Request) -> None:
        for sequence in request.sequences:
            if sequence in self._listeners:
                self._scheduler.cancel(sequence)
                self._forget(sequence)

    def _send(self, sequences: list[Sequence]) -> None:
        mail: list[tuple[Events, tuple[int, Reply] | Exception]] = []
        for sequence in sequences:
            events, index, _ = self._listeners[sequence]
            if isinstance(error := sequence.error, ApiError | None):
                mail.append((events, error or (index, sequence.take())))
            else:
                mail.append((events, ApiError(f"the model failed: {error}", status=500)))
            self._unsent.discard(sequence)
            if error or sequence.finish_reason:
                self._forget(sequence)
        self._loop.call_soon_threadsafe(_deliver, mail)

    def _step(self) -> list[Sequence]:
        """Runs one step, and returns the sequences whose news cannot wait."""
        try:
            advanced = self._scheduler.step()
        except Exception as error:  # Such as a lack of memory, which later requests may not meet.
            logging.getLogger("slantile").error("slantile: a step failed: %r", error)
            self._scheduler.fail(error.with_traceback(None))
            return list(self._listeners)
        urgent = []
        for sequence in advanced:
            if sequence.finish_reason or sequence.error:
                urgent.append(sequence)
            elif sequence in self._started:
                self._unsent.add(sequence)
            elif self._listeners[sequence].is_stream and sequence.has_started:
                self._started.add(sequence)
                urgent.append(sequence)
        return urgent

    def _run(self) -> None:
        due = 0.0
        while True:
            while not (self._scheduler and self._calls.empty()):
                if (call := self._calls.get()) is None:
                    self._scheduler.fail(ApiError("the server is shutting down", status=503))
                    self._send(list(self._listeners))
                    return
                call()
            if urgent := self._step():
                self._send(urgent)
            if self._unsent and (now := time.monotonic()) >= due:
                interval = min(_INTERVAL_PER_STREAM * len(self._unsent), _LONGEST_INTERVAL)
                due = now + max(interval, _SHORTEST_INTERVAL)
                self._send(list(self._unsent))
