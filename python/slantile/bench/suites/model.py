"""A whole model on the decoder, beside llama.cpp if its binaries are given."""

import dataclasses
import functools
import hashlib
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import slantile as st
from slantile import _core, _folders
from slantile.bench import llama_cpp, random_model
from slantile.bench.case import CeilingTiming, Result, Timing
from slantile.bench.ceilings import READ
from slantile.bench.llama_cpp import Job, Variant
from slantile.bench.suite import ModelChoice, Row, Session
from slantile.llm import weights

_JOBS = {
    "prefill": Job(512),
    "decode": Job(0, 64),
    "decode-8-sequences": Job(32, 32, 8),
    "decode-after-4096": Job(4096, 16),
    "prefill-4096": Job(4096),
}
_LONG_PROMPT = 1024
# A variant of llama.cpp is dropped once its best time is this many times that of another.
_SLOW_FACTOR = 1.2


def _bytes_read(layer: dict[str, Any], share: float = 1) -> float:
    packed = "format" in layer
    sizes = (w.codes.nbytes + w.scales.nbytes if packed else w.nbytes for w in layer["weights"])
    return float(share * sum(sizes))


class _Subject:
    def __init__(self, choice: ModelChoice) -> None:
        source: weights.Source
        if choice.model in random_model.SHAPES:
            self.description = random_model.description_of(random_model.SHAPES[choice.model])
            source = random_model.RandomSource(self.description)
        elif choice.llama_cpp and not choice.gguf:
            raise ValueError("--llama-cpp needs --gguf, the files of the same model")
        else:
            source = reader = _folders.open_reader(_folders.locate(choice.model))
            self.description = reader.description
        self._arranged = weights.arrange(self.description, source)
        self.decoder = _core.Decoder(self._arranged, weights.default_dtype(self._arranged))
        self.variants: list[Variant] = []
        if binaries := choice.llama_cpp:
            self._folder = tempfile.TemporaryDirectory()
            files = choice.gguf or llama_cpp.random_files(
                self.description, binaries, Path(self._folder.name)
            )
            self.variants = [Variant(binaries, f, on) for f in files for on in (True, False)]

    def tokens(self, *shape: int) -> Any:
        return np.random.default_rng(0).integers(self.description.vocabulary, size=shape).tolist()

    def weight_bytes(self) -> float:
        """What one token reads."""
        total = _bytes_read(self._arranged["head"])
        for block in self._arranged["blocks"]:
            router = block.get("router")
            share = router["chosen"] / len(router["weight"]) if router else 1
            total += sum(map(_bytes_read, (*block["qkv"], block["out"])))
            total += sum(_bytes_read(layer, share) for layer in (*block["gate_up"], block["down"]))
        return total


_subject = functools.lru_cache(maxsize=1)(_Subject)


class _Run:
    """A job on slantile."""

    def __init__(self, subject: _Subject, job: Job) -> None:
        self._decoder, self._job = subject.decoder, job
        self._tokens = subject.tokens(job.sequences, job.prompt + job.new)
        self._caches = [self._decoder.new_cache() for _ in self._tokens]
        if job.new and job.prompt:
            self._feed(job.prompt)

    def _feed(self, count: int) -> Any:
        start = len(self._caches[0])
        pairs = zip(self._caches, self._tokens, strict=True)
        return self._decoder.forward([(c, ids[start : start + count], 1) for c, ids in pairs])

    def _truncate(self, size: int) -> None:
        for cache in self._caches:
            cache.truncate(size)

    def seconds(self) -> float:
        job = self._job
        self._truncate(job.prompt if job.new else 0)
        start = time.perf_counter()
        for count in [1] * job.new or [job.prompt]:
            self._logits = self._feed(count)
        return time.perf_counter() - start

    def is_right(self) -> bool:
        """Whether the last logits have the same bits when their tokens are fed the other way."""
        count = self._job.new or 1
        self._truncate(len(self._caches[0]) - count)
        same = self._feed(count).tobytes() == self._logits.tobytes()
        return bool(same and np.isfinite(self._logits).all())


def _contenders(subject: _Subject, job: Job, session: Session) -> list[Variant]:
    """The variants that are nearly the fastest on a short job of this kind, in two tries."""
    short = Job(8, 8, job.sequences) if job.new else Job(128)
    best = dict.fromkeys(subject.variants, math.inf)
    for variant in subject.variants * 2:
        session.timer.show(f"trying {variant.name}")
        best[variant] = min(best[variant], variant.seconds(short, st.get_num_threads()))
    ranked = sorted(best, key=best.__getitem__)[: 1 if job.prompt > _LONG_PROMPT else 3]
    return [
        dataclasses.replace(variant, flash_attention=on)
        for variant in ranked
        if best[variant] < _SLOW_FACTOR * best[ranked[0]]
        for on in (True, False)
    ]


def timed(job: Job, session: Session, _dtype: str) -> Result:
    subject = _subject(session.model)
    run = _Run(subject, job)
    # A Timing's rate counts units of 10^9, so this work makes it tokens a second.
    work = 1e9 * job.sequences * (job.new or job.prompt)
    run.seconds()
    ours = Timing("slantile", True, work, 0 if run.is_right() else math.inf, [])
    peers = {v: Timing(v.name, False, work, 0, []) for v in _contenders(subject, job, session)}
    read = CeilingTiming(READ.name, READ.unit, subject.weight_bytes() * job.new, [])
    start = time.perf_counter()
    while (
        len(ours.samples) < max(session.timer.rounds, 1)
        or time.perf_counter() - start < session.timer.seconds
    ):
        session.timer.show(f"round {len(ours.samples) + 1}")
        ours.samples.append(run.seconds())
        # The first reading also wakes the threads.
        read.samples.append(max(READ.sample(0) for _ in range(3)))
        for variant, timing in peers.items():
            if not timing.note:
                timing.samples.append(variant.seconds(job, st.get_num_threads()))
        for timing in peers.values():
            if min(timing.samples) > _SLOW_FACTOR * min(each.seconds for each in peers.values()):
                timing.note = "dropped as slower"
    is_bound_by_weights = job.new and not job.prompt
    return Result([ours, *peers.values()], "tokens/s", [read] if is_bound_by_weights else [])


def same_bits(session: Session, _dtype: str) -> Result:
    """The digest of one prompt's logits, alone and in a batch, on two numbers of threads."""
    subject, threads = _subject(session.model), st.get_num_threads()
    decoder, prompts = subject.decoder, subject.tokens(8, 16)
    timing, digests = Timing("slantile", True, 1e9 * 8 * 16, 0, []), {}
    try:
        for count, batch in ((1, 1), (1, 8), (max(threads, 2), 1), (max(threads, 2), 8)):
            st.set_num_threads(count)
            start = time.perf_counter()
            logits = decoder.forward([(decoder.new_cache(), ids, 1) for ids in prompts[:batch]])
            timing.samples[:] = [time.perf_counter() - start]
            label = f"batch {batch} on {count} thread{'s' * (count > 1)}"
            digests[label] = hashlib.sha256(logits[0]).hexdigest()[:12]
    finally:
        st.set_num_threads(threads)
    violations = ["the logits' digests differ"] * (len(set(digests.values())) > 1)
    return Result([timing], "tokens/s", facts=digests, violations=violations)


def rows() -> Iterator[Row]:
    for name, job in _JOBS.items():
        yield Row(name, functools.partial(timed, job), ("",), job.prompt < _LONG_PROMPT)
    yield Row("same-bits", same_bits, ("",))
