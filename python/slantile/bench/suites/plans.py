"""The planner's choice against the tuner's, timed again so that noise in tuning does not count."""

import dataclasses
import functools
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import slantile as st
from slantile.bench.case import Result
from slantile.bench.suite import Row, Session
from slantile.bench.suites.matmul import Operands, Shape

SHAPES = (
    # SmolLM2-135M
    *(Shape(m, k, n) for m in (1, 32, 512) for k, n in ((576, 1536), (1536, 576))),
    Shape(128, 576, 576),
    Shape(128, 576, 192),
    Shape(1, 576, 49152),
    # GPT-2, which stores its weights [K, N]
    *(Shape(m, k, n, "row") for m in (1, 16, 256) for k, n in ((768, 2304), (3072, 768))),
    # Qwen2.5-0.5B and Llama-3.2-1B
    Shape(4, 896, 4864),
    Shape(64, 4864, 896),
    Shape(8, 2048, 8192),
    Shape(128, 2048, 2048),
    Shape(1024, 2048, 512),
    # Llama-3-8B
    Shape(1, 4096, 14336),
    Shape(16, 4096, 4096),
    Shape(512, 4096, 4096),
)


def untuned_against_tuned(shape: Shape, session: Session, dtype: str) -> Result:
    problem = shape.problem(dtype)
    untuned = st.candidates(**problem)[0]
    session.timer.show("tuning")
    with (
        tempfile.TemporaryDirectory(prefix="slantile-") as folder,
        mock.patch.dict(os.environ, SLANTILE_CACHE_DIR=folder),
    ):
        start = time.perf_counter()
        tuned = st.tune(**problem)
        seconds = time.perf_counter() - start

    operands = Operands(shape, dtype)
    pair = operands.ours("untuned", plan=untuned), operands.ours("tuned", plan=tuned)
    changes = [
        f"{name} {getattr(untuned, name)} -> {getattr(tuned, name)}"
        for name in (field.name for field in dataclasses.fields(tuned) if field.compare)
        if getattr(untuned, name) != getattr(tuned, name)
    ]
    facts = {"tuning seconds": seconds, "changes": "; ".join(changes) or "none"}
    # Two contenders need less time than a row of peers.
    timer = dataclasses.replace(session.timer, seconds=session.timer.seconds / 2)
    result = timer.time(operands.case(*pair, facts=facts))
    if pair[0].run(0).tobytes() != pair[1].run(0).tobytes():
        result.violations.append("tuning changed the bits of the result")
    return result


def rows() -> Iterator[Row]:
    for shape in SHAPES:
        yield Row(str(shape), functools.partial(untuned_against_tuned, shape))


def summary(results: list[Result]) -> dict[str, Any]:
    ratios = [result.ratios["tuned"] for result in results]
    return {
        "shapes": len(results),
        "geometric mean": statistics.geometric_mean(ratios),
        "worst": min(ratios),
        "longest tuning seconds": max(result.facts["tuning seconds"] for result in results),
        "same bits": not any(result.violations for result in results),
    }
