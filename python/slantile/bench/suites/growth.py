"""Ten times the rows or entries: the time that they take, and the memory beyond the operands."""

import concurrent.futures
import dataclasses
import functools
import multiprocessing
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import slantile as st
from slantile.bench.case import Case, Result
from slantile.bench.data import DTYPES
from slantile.bench.suite import Row, Session
from slantile.bench.suites import masked, matmul

FACTOR = 10
SCRATCH_BYTES = 64 * 2**20  # the bound, for each thread


def _status_bytes(field: str) -> int:
    status = Path("/proc/self/status").read_bytes().decode(errors="replace")
    return int(re.findall(rf"{field}:\s*(\d+) kB", status)[0]) * 1024


def _peak_growth(operator: str, shape: masked.Shape, dtype: str, threads: int, isa: str) -> int:
    st.set_num_threads(threads)
    st.set_isa(isa)
    batch, m, k, n = dataclasses.astuple(shape)
    a, b, out = (np.ones((batch, *each), DTYPES[dtype]) for each in ((m, k), (k, n), (m, n)))
    lengths = np.full(batch, m)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _status_bytes("VmRSS")
    if operator == "matmul":
        st.matmul(a[0], b[0], out=out[0])
    elif operator == "masked_bmm":
        st.masked_bmm(a, b, lengths=lengths, out=out)
    else:
        st.grouped_matmul(a.reshape(-1, k), b, lengths, out=out.reshape(-1, n))
    return _status_bytes("VmHWM") - before


def _add_memory(result: Result, operator: str, shapes: list[masked.Shape], dtype: str) -> Result:
    """Measures each peak in a new process, since this one would reuse memory that it holds."""
    threads, isa = st.get_num_threads(), st.info()["isa"]
    for timing, shape in zip(result.timings, shapes, strict=True):
        spawn = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, spawn) as process:
            peak = process.submit(_peak_growth, operator, shape, dtype, threads, isa).result()
        result.facts[f"peak MiB at {timing.name}"] = peak / 2**20
        if peak > SCRATCH_BYTES * threads:
            result.violations.append(f"{peak} bytes of scratch are more than the bound")
    result.facts["time ratio"] = result.timings[0].seconds / result.timings[1].seconds
    return result


def more_rows(shape: matmul.Shape, session: Session, dtype: str) -> Result:
    shapes = [dataclasses.replace(shape, m=shape.m * FACTOR), shape]
    large, small = (matmul.Operands(each, dtype) for each in shapes)
    case = large.case(large.ours(f"{FACTOR}x"), small.ours("1x"))
    batches = [masked.Shape(1, each.m, each.k, each.n) for each in shapes]
    return _add_memory(session.timer.time(case), "matmul", batches, dtype)


def more_entries(operator: str, shape: masked.Shape, session: Session, dtype: str) -> Result:
    grouped = operator == "grouped_matmul"
    shapes = [dataclasses.replace(shape, batch=shape.batch * FACTOR), shape]
    small = masked.Batch(shape, dtype, grouped=grouped)
    large = masked.Batch(shapes[0], dtype, grouped=grouped, lengths=np.tile(small.lengths, FACTOR))
    contenders = [large.ours(f"{FACTOR}x"), small.ours("1x")]
    case = Case(contenders, large.check, large.flop)
    return _add_memory(session.timer.time(case), operator, shapes, dtype)


def rows() -> Iterator[Row]:
    for shape in (matmul.Shape(256, 2048, 2048, "row"), matmul.Shape(2048, 1024, 1024, "row")):
        yield Row(f"rows-{shape}", functools.partial(more_rows, shape))
    for kind, operator in (("bmm", "masked_bmm"), ("grouped", "grouped_matmul")):
        batch = masked.Shape(32, 128, 768, 768)
        yield Row(f"{kind}-{batch}", functools.partial(more_entries, operator, batch))
