"""Rows of the dist suite: the decoder on all ranks, against one process on their cores."""

import functools
import os
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import slantile as st
from slantile import _core
from slantile.bench import random_model
from slantile.bench.case import Result, Timing
from slantile.bench.ranks import join
from slantile.bench.suite import Row, Session
from slantile.dist._exchange import Exchange, host_id
from slantile.llm import weights

# How many tokens each step of a sample has.
JOBS = {"prefill": [512], "decode": [1] * 16}


@functools.cache
def random_weights(model: str) -> dict[str, Any]:
    description = random_model.description_of(random_model.SHAPES[model])
    return weights.arrange(description, random_model.RandomSource(description))


def run_steps(decoder: _core.Decoder, steps: list[int]) -> tuple[float, Any]:
    """Returns the seconds that they took, and the last logits."""
    random, cache = np.random.default_rng(0), decoder.new_cache()
    pieces = [random.integers(2**15, size=count).tolist() for count in steps]
    start = time.perf_counter()
    for tokens in pieces:
        logits = decoder.forward([(cache, tokens, 1)])
    return time.perf_counter() - start, logits


def _measure(model: str, steps: list[int], session: Session, dtype: str) -> Result:
    ranks, arranged = join(), random_weights(model)
    exchange, own_threads = Exchange(ranks.group, 300), st.get_num_threads()
    shared, whole = _core.Decoder(arranged, dtype, exchange.core), _core.Decoder(arranged, dtype)
    places = exchange.all_gather([host_id(), list(os.sched_getaffinity(0)), own_threads])
    local = [place for place in places if place[0] == places[0][0]]
    cores = {core for _, own, _ in local for core in own}
    threads = min(sum(count for _, _, count in local), len(cores))

    def run_whole() -> tuple[float, Any]:
        os.sched_setaffinity(0, cores)  # of this thread, and of the workers that it starts
        st.set_num_threads(threads)
        try:
            return run_steps(whole, steps)
        finally:
            st.set_num_threads(own_threads)

    ours: list[float] = []
    alone: list[float] = []
    differs = False
    with ThreadPoolExecutor(1) as other_thread:
        # The first round warms up.
        while len(ours) <= session.timer.rounds or sum(ours + alone) < session.timer.seconds:
            session.timer.show(f"round {len(ours)}")
            seconds, logits = run_steps(shared, steps)
            ours.append(max(exchange.all_gather(seconds)))
            if exchange.rank == 0:
                seconds, expected = other_thread.submit(run_whole).result()
                differs |= logits.tobytes() != expected.tobytes() or not np.isfinite(logits).all()
            else:
                time.sleep(max(alone[-2:], default=0))  # A waiting rank would take from its core.
            alone.append(exchange.all_gather(seconds)[0])
            exchange.all_gather(None)  # Every rank is awake now.

    work = sum(steps) * 1e9
    return Result(
        [
            Timing("slantile", True, work, float("inf") if differs else 0, ours[1:]),
            Timing(f"one process, {threads} threads", True, work, 0, alone[1:]),
        ],
        "tokens/s",
        facts={"transport": ranks.name, "ranks": len(places)},
    )


def rows() -> Iterator[Row]:
    for model in random_model.SHAPES:
        for job, steps in JOBS.items():
            build = functools.partial(_measure, model, steps)
            yield Row(f"{job}-{model.removeprefix('random-')}", build, ("float16",), default=False)
