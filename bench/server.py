"""Loads slantile's server and llama.cpp's with the same requests. docs/server.md has the method."""

import argparse
import asyncio
import concurrent.futures
import contextlib
import json
import multiprocessing
import pydoc_data.topics
import socket
import statistics
import subprocess
import threading
import time
import urllib.request
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import slantile as st
from slantile import llm
from slantile.server.app import Server

HOST = "127.0.0.1"
PROMPT_TOKENS = REPLY_TOKENS = 128
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 1, "min_p": 0, "max_tokens": REPLY_TOKENS}
Request = tuple[list[int], int]  # a prompt and a seed


class Answer(NamedTuple):
    first_token_seconds: float
    stream: bytes

    def chunks(self) -> list[Any]:
        lines = self.stream.split(b"\n")
        return [json.loads(line[6:]) for line in lines if line.startswith(b"data: {")]

    def text(self) -> str:
        return "".join(choice["text"] for chunk in self.chunks() for choice in chunk["choices"])

    def tokens(self) -> int:
        return int(self.chunks()[-1]["usage"]["completion_tokens"])


async def ask(port: int, prompt: list[int], seed: int) -> Answer:
    """The clients share the servers' cores, so they only collect bytes while the clock runs."""
    fields = {"prompt": prompt, "seed": seed, "stream_options": {"include_usage": True}}
    body = json.dumps(fields | SAMPLING | {"stream": True})
    start = time.perf_counter()
    reader, writer = await asyncio.open_connection(HOST, port)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: {HOST}\r\nContent-Length: {len(body)}\r\n"
    writer.write(f"{head}Content-Type: application/json\r\n\r\n{body}".encode())
    if b" 200 " not in (status := await reader.readline()):
        raise RuntimeError(f"the server answered {status!r}")
    await reader.readuntil(b"\r\n\r\n")
    chunks, first = [], 0.0
    while size := int(await reader.readline(), 16):
        chunks.append((await reader.readexactly(size + 2))[:-2])
        if not first and b"data:" in chunks[-1]:
            first = time.perf_counter() - start
    writer.close()
    return Answer(first, b"".join(chunks))


def run_clients(port: int, clients: list[list[Request]]) -> tuple[float, list[list[Answer]]]:
    """Each client sends its requests one after another. Returns the time that all took."""

    async def client(requests: list[Request]) -> list[Answer]:
        return [await ask(port, *request) for request in requests]

    async def together() -> tuple[float, list[list[Answer]]]:
        start = time.perf_counter()
        answers = await asyncio.gather(*map(client, clients))
        return time.perf_counter() - start, answers

    return asyncio.run(together())


class Recorder:
    """Notes the server's batches, to time the decoder alone on them."""

    def __init__(self, decoder: Any) -> None:
        self.decoder, self.new_cache = decoder, decoder.new_cache
        self.batches: list[list[tuple[int, int, list[int], int]]] = []

    def forward(self, batch: list[Any]) -> Any:
        self.batches.append(
            [(id(cache), len(cache), tokens, rows) for cache, tokens, rows in batch]
        )
        return self.decoder.forward(batch)

    def replay(self) -> float:
        caches: dict[int, Any] = {}
        seconds = 0.0
        for batch in self.batches:
            for key, size, _, _ in batch:
                if key not in caches or size == 0:
                    caches[key] = self.new_cache()
                if (missing := size - len(caches[key])) > 0:  # The server had copied a prefix.
                    self.decoder.forward([(caches[key], [0] * missing, 0)])
                caches[key].truncate(size)
            step = [(caches[key], tokens, rows) for key, _, tokens, rows in batch]
            start = time.perf_counter()
            self.decoder.forward(step)
            seconds += time.perf_counter() - start
        return seconds


@contextlib.contextmanager
def our_server(model: llm.Model, recorder: Recorder) -> Iterator[int]:
    session = llm.Session(model)
    session.scheduler.decoder = recorder
    server = Server(session, name="model", fingerprint="", queue=256)
    with socket.create_server((HOST, 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@contextlib.contextmanager
def their_server(args: argparse.Namespace, gguf: Path, slots: int) -> Iterator[int]:
    with socket.create_server((HOST, 0)) as probe:
        port = probe.getsockname()[1]
    threads, context = st.get_num_threads(), slots * 2 * (PROMPT_TOKENS + REPLY_TOKENS)
    command = [args.llama_server, "-m", gguf, "--host", HOST, "--port", port, "-np", slots]
    command += [
        "-t",
        threads,
        "-tb",
        threads,
        "-c",
        context,
        "--offline",
        *args.llama_options.split(),
    ]
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        try:
            while process.poll() is None:
                time.sleep(0.1)
                with contextlib.suppress(OSError), direct.open(f"http://{HOST}:{port}/health"):
                    break
            else:
                raise RuntimeError(f"{args.llama_server} ended with status {process.returncode}")
            yield port
        finally:
            process.terminate()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or OWNER/NAME on the hub")
    parser.add_argument("--llama-server", type=Path, help="that program")
    parser.add_argument("--gguf", type=Path, nargs="+", default=[], help="the same model, for it")
    parser.add_argument("--llama-options", default="", help="more of its options, in one string")
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 4, 16])
    parser.add_argument("--requests", type=int, default=2, help="of each client, in each round")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeats", type=int, default=16, help="of the one seeded request")
    args = parser.parse_args()
    if args.gguf and not args.llama_server:
        parser.error("--gguf needs --llama-server")
    return args


def main() -> None:
    args = parse_arguments()
    model = llm.load(args.model)
    recorder = Recorder(model.decoder)
    prose = model.tokenizer.encode(" ".join("".join(pydoc_data.topics.topics.values()).split()))
    pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
    names = ["slantile", *(f"llama-server, {path.name}" for path in args.gguf)]

    def fresh(index: int) -> Request:
        start = index * PROMPT_TOKENS % (len(prose) - PROMPT_TOKENS)
        return prose[start : start + PROMPT_TOKENS], index

    def load(which: int, clients: list[list[Request]]) -> tuple[float, list[list[Answer]]]:
        """On a new server, which has seen only a short request that warms it up."""
        gguf = args.gguf[which - 1] if which else None
        with (
            their_server(args, gguf, len(clients)) if gguf else our_server(model, recorder) as port
        ):
            pool.submit(run_clients, port, [[(prose[-4:], 0)]]).result()
            recorder.batches.clear()
            return pool.submit(run_clients, port, clients).result()

    for count in args.clients:
        rates: list[list[float]] = [[] for _ in names]
        waits: list[list[float]] = [[] for _ in names]
        shares = []
        for turn in range(args.rounds):
            starts = range(turn * count, (turn + 1) * count)
            clients = [[fresh(s * args.requests + i) for i in range(args.requests)] for s in starts]
            for which in range(len(names)):
                seconds, answers = load(which, clients)
                flat = [answer for client in answers for answer in client]
                rates[which].append(sum(answer.tokens() for answer in flat) / seconds)
                waits[which] += [answer.first_token_seconds for answer in flat]
                if which == 0:
                    shares.append(recorder.replay() / seconds)
        for name, rate, wait in zip(names, rates, waits, strict=True):
            share = f", {statistics.median(shares):.0%} of forward alone" * (name == "slantile")
            print(
                f"{count:3} clients, {name}: {statistics.median(rate):.0f} tokens/s{share}; "
                f"first token after {statistics.median(wait) * 1000:.0f} ms",
                flush=True,
            )

    # Eight clients send the seeded request, each at its own turns, among other prompts.
    seeded, turns = fresh(0), -(-args.repeats // 8) + 1
    clients = [
        [fresh(1 + c * turns + t) if c >= 8 or t == c % turns else seeded for t in range(turns)]
        for c in range(16)
    ]
    for which, name in enumerate(names if args.repeats else ()):
        pairs = zip(clients, load(which, clients)[1], strict=True)
        texts = [a.text() for pair in pairs for r, a in zip(*pair, strict=True) if r is seeded]
        alone = load(which, [[seeded], *([] for _ in clients[1:])])[1][0][0].text()
        print(
            f"{name}: {len(set(texts))} distinct answers to {len(texts)} copies of one seeded "
            f"request under load; {texts.count(alone)} equal its answer alone"
        )


if __name__ == "__main__":
    main()
