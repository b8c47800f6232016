"""Simulates the decoder on 2 to 64 ranks, for the cost model of docs/ranks.md.

Rank 0's share of a step really runs, on one thread, and is timed. Its messages only advance a
clock, as if every other rank were as fast and had a full-duplex link of its own.
"""

import argparse
import collections
import time
from typing import Any

import slantile as st
from slantile import _core
from slantile.bench.suites.dist_decoder import JOBS, random_weights, run_steps


class RecordingTransport:
    """Notes when each round starts and is awaited, in this thread's time less its own."""

    rank = 0

    def __init__(self, size: int) -> None:
        self.size = size
        self.events: list[tuple[float, list[int] | None]] = []
        self._own_seconds = 0.0

    def _note(self, sends: list[tuple[int, Any]] | None) -> None:
        now = time.thread_time()
        sizes = None if sends is None else [len(memory) for _, memory in sends]
        self.events.append((now - self._own_seconds, sizes))
        self._own_seconds += time.thread_time() - now

    def start(self, _receives: Any, sends: list[tuple[int, Any]]) -> None:
        self._note(sends)

    def finish(self, _seconds: float) -> None:
        self._note(None)

    def replay(self, latency: float, message_cost: float, byte_rate: float) -> float:
        """The seconds from the first event to the last, on such a link."""
        delay = link_free = 0.0
        arrivals: collections.deque[float] = collections.deque()
        for moment, sizes in self.events:
            if sizes is None:
                delay = max(delay, arrivals.popleft() - moment)
            else:
                delay += message_cost * len(sizes)
                link_free = max(link_free, moment + delay) + sum(sizes) / byte_rate
                arrivals.append(link_free + latency)
        return self.events[-1][0] - self.events[0][0] + delay


def record(model: str, ranks: int, steps: list[int], tries: int) -> RecordingTransport:
    """The fastest of some tries."""
    transport, best = RecordingTransport(ranks), RecordingTransport(ranks)
    decoder = _core.Decoder(random_weights(model), "float16", _core.Group.over(transport))
    for _ in range(tries):
        transport.events = []
        run_steps(decoder, steps)
        if not best.events or transport.replay(0, 0, 1e99) < best.replay(0, 0, 1e99):
            best.events = transport.events
    return best


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="random-1b")
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4, 8, 16, 32, 64])
    parser.add_argument("--tries", type=int, default=3)
    parser.add_argument(
        "--links",
        nargs="+",
        default=["1,1,80", "20,5,25", "50,5,1"],
        metavar="L,O,B",
        help="latency and processor time of a message in microseconds, and Gbit/s",
    )
    args = parser.parse_args()
    st.set_num_threads(1)
    links = [tuple(map(float, link.split(","))) for link in args.links]
    print("job", "ranks", "rounds", "MB sent", "ms with no link", *args.links, sep="\t")
    for job, steps in JOBS.items():
        for ranks in args.ranks:
            run = record(args.model, ranks, steps, args.tries)
            rounds = [sizes for _, sizes in run.events if sizes is not None]
            times = [run.replay(0, 0, 1e99)]
            times += [
                run.replay(lag / 1e6, cost / 1e6, rate * 1e9 / 8) for lag, cost, rate in links
            ]
            figures = [sum(map(sum, rounds)) / 1e6, *(each * 1e3 for each in times)]
            shown = (f"{figure / len(steps):.2f}" for figure in figures)
            print(job, ranks, len(rounds) // len(steps), *shown, sep="\t")


if __name__ == "__main__":
    main()
