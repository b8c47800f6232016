"""`slantile serve` on loopback, through OpenAI's client. Its types check the replies' shapes."""

import concurrent.futures
import contextlib
import gc
import http.client
import json
import random
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from support import environment
from tiny_models import TEXT, build, edit_json, save

pytest.importorskip("uvicorn")
openai = pytest.importorskip("openai")

from openai.types import Completion, Model  # noqa: E402
from openai.types.chat import ChatCompletion, ChatCompletionChunk  # noqa: E402
from openai.types.shared import ErrorObject  # noqa: E402

import slantile as st  # noqa: E402
from slantile import llm  # noqa: E402
from slantile.cli import main, serve  # noqa: E402
from slantile.llm.sequence import Sequence  # noqa: E402
from slantile.server.app import Server  # noqa: E402

# The client calls /v1/completions deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}<end>{% endfor %}assistant:"
HELLO = [{"role": "user", "content": "Hello"}]
TOKEN_BYTES = 2 * 2 * 2 * 12 * 2


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    made = build(max_position_embeddings=1024, eos_token_id=None)
    folder = save(made, tmp_path_factory.mktemp("model"))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return llm.load(folder)


class Gated:
    """A decoder that can be held up, slowed down or made to fail."""

    def __init__(self, inner):
        self.inner, self.new_cache = inner, inner.new_cache
        self.gate, self.delay, self.error, self.after_step = (
            threading.Event(),
            0,
            None,
            lambda: None,
        )
        self.gate.set()

    def forward(self, batch):
        assert self.gate.wait(60)
        if self.delay:
            time.sleep(self.delay)
        if error := self.error:
            self.error = None
            raise error
        result = self.inner.forward(batch)
        self.after_step()
        return result


class Running:
    def __init__(self, model, cache_tokens=10**6, queue=256, **options):
        session = llm.Session(model, cache_bytes=cache_tokens * TOKEN_BYTES)
        self.scheduler = session.scheduler
        self.decoder = self.scheduler.decoder = Gated(model.decoder)
        self.server = Server(session, name="tiny/m", fingerprint="fp", queue=queue, **options)
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.port = listener.getsockname()[1]
        self.client = client_of(f"http://127.0.0.1:{self.port}/v1")
        self.thread = threading.Thread(target=self.server.run, args=([listener],), daemon=True)
        self.thread.start()

    def close(self):
        self.decoder.gate.set()
        self.server.should_exit = True
        self.thread.join(60)
        self.client.close()
        assert not self.thread.is_alive()

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def fetch(self, *request, **headers):
        with contextlib.closing(self.send(*request, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def refusal(self, *request, **headers):
        status, text = self.fetch(*request, **headers)
        error = json.loads(text)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return status, ErrorObject.model_validate(error, strict=True)

    def is_idle(self):
        return not (self.scheduler or self.server.choices.held or self.server.values.held)


def client_of(url):
    direct = openai.DefaultHttpxClient(trust_env=False)
    return openai.OpenAI(base_url=url, api_key="secret", max_retries=0, http_client=direct)


def serving(model, **options):
    return contextlib.closing(Running(model, **options))


@pytest.fixture(scope="module")
def up(model):
    with serving(model) as running:
        yield running


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def checked(kind, result):
    """The client builds its objects without checking them."""
    return kind.model_validate(result.to_dict(), strict=True)


def test_models_and_health(up):
    (card,) = up.client.models.list()
    assert checked(Model, card).id == up.client.models.retrieve("tiny/m").id == "tiny/m"
    assert up.fetch("/health")[0] == 200
    with pytest.raises(openai.NotFoundError):
        up.client.models.retrieve("other")
    assert up.refusal("/v1/embeddings", {})[0] == 404
    assert up.refusal("/v1/completions")[0] == 405


def test_completions_are_generates(up, model):
    options = {"max_tokens": 20, "temperature": 0.7, "top_p": 0.9}
    prompts = ["Line", [5, 6, 7]]
    result = up.client.completions.create(model="tiny/m", prompt=prompts, n=2, seed=-3, **options)
    expected = [model.generate([p], seed=seed, **options)[0] for p in prompts for seed in (-3, -2)]
    assert [(c.index, c.text, c.finish_reason) for c in checked(Completion, result).choices] == [
        (index, reply.text, reply.finish_reason) for index, reply in enumerate(expected)
    ]
    written = sum(len(reply.tokens) for reply in expected)
    assert list(result.usage.to_dict().values()) == [written, 7, written + 7]
    assert (result.model, result.system_fingerprint) == ("tiny/m", "fp")
    assert all("logprobs" in choice for choice in result.to_dict()["choices"])

    text = expected[0].text
    asked = {"model": "tiny/m", "prompt": "Line", "seed": -3, "stop": text[5:8], **options}
    (choice,) = up.client.completions.create(**asked).choices
    assert (choice.text, choice.finish_reason) == (text[: text.index(text[5:8])], "stop")


@pytest.mark.parametrize("as_tokens", [False, True])
@pytest.mark.parametrize("max_tokens", [0, 6])
def test_echo_scores_the_prompt(up, model, as_tokens, max_tokens):
    text = "A café."
    ids = model.tokenizer.encode(text)
    asked = {"prompt": ids if as_tokens else text, "max_tokens": max_tokens, "temperature": 0}
    (choice,) = up.client.completions.create(model="tiny/m", echo=True, logprobs=2, **asked).choices
    (reply,) = model.generate(text, max_tokens=max_tokens)
    tokens, found = ids + reply.tokens, choice.logprobs
    rows = st.log_softmax(model.forward([(model.new_cache(), tokens)], all_logits=True)[0])[:-1]
    assert choice.text == text + reply.text
    assert found.token_logprobs == [None, *(r[t] for r, t in zip(rows, tokens[1:], strict=True))]
    assert found.tokens[:8] == [*"A caf", "bytes:\\xc3", "bytes:\\xa9", "."]
    assert found.text_offset[:9] == [0, 1, 2, 3, 4, 5, 5, 6, 7][: len(tokens)]
    assert len(found.tokens) == len(found.text_offset) == len(tokens)
    assert found.top_logprobs[0] is None
    for row, top, token in zip(rows, found.top_logprobs[1:], found.tokens[1:], strict=True):
        assert list(top.values())[:2] == sorted(row)[:-3:-1]
        assert token in top


def test_chat_whole_and_streamed(up, model):
    parts = [{"type": "text", "text": "a<end>"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": "S"}, {"role": "user", "content": parts}]
    plain = [{"role": "system", "content": "S"}, {"role": "user", "content": "a<end>b"}]
    (reply,) = model.generate([plain], max_tokens=30, temperature=1, seed=1, logprobs=3)
    asked = {"model": "tiny/m", "messages": messages, "max_completion_tokens": 30, "seed": 1}
    asked |= {"logprobs": True, "top_logprobs": 3, "frequency_penalty": 0, "tools": [], "user": "u"}
    whole = checked(ChatCompletion, up.client.chat.completions.create(**asked))
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason) == (reply.text, reply.finish_reason)
    assert whole.usage.prompt_tokens == len("system:S.user:a<end>b.assistant:")
    assert [(e.logprob, [t.logprob for t in e.top_logprobs]) for e in choice.logprobs.content] == [
        (each.logprob, [value for _, value in each.top]) for each in reply.logprobs
    ]
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode(errors="replace").removesuffix("<end>") == reply.text

    with up.client.chat.completions.create(
        **asked, stream=True, stream_options={"include_usage": True}
    ) as stream:
        *chunks, last = (checked(ChatCompletionChunk, chunk) for chunk in stream)
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len(chunks) > 1 and len({chunk.id for chunk in chunks}) == 1
    parts = [chunk.choices[0] for chunk in chunks]
    assert [part.delta.role for part in parts] == ["assistant"] + [None] * (len(parts) - 1)
    assert [part.finish_reason for part in parts[-2:]] == [None, reply.finish_reason]
    assert "".join(part.delta.content for part in parts) == reply.text
    assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
    assert up.fetch("/v1/chat/completions", asked | {"stream": True})[1].endswith(
        "data: [DONE]\n\n"
    )

    # A reply goes back into the next request as it is.
    asked["messages"] = [*messages, choice.message.model_dump(), *HELLO]
    assert up.client.chat.completions.create(**asked).usage.prompt_tokens > 50


def test_an_unseeded_request_can_be_repeated_from_its_reply(up):
    asked = {"model": "tiny/m", "prompt": "Line", "max_tokens": 30}
    first, second = (up.client.completions.create(**asked) for _ in range(2))
    assert first.seed != second.seed
    assert up.client.completions.create(**asked, seed=first.seed).choices == first.choices


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"frequency_penalty": 0.5}, "frequency_penalty"),
        ({"logit_bias": {"1": 5}}, "logit_bias"),
        ({"best_of": 2}, "best_of"),
        ({"suffix": "x"}, "suffix"),
        ({"mystery": 1}, "mystery"),
        ({"temperature": 3}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_p": "1"}, "top_p"),
        ({"max_tokens": True}, "max_tokens"),
        ({"max_tokens": 1024}, "prompt"),
        ({"logprobs": 21}, "logprobs"),
        ({"seed": 2**63}, "seed"),
        ({"stop": [1]}, "stop"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": {"other": 1}}, "stream_options.other"),
        ({"prompt": None}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": "\ud800"}, "prompt"),
        ({"prompt": [260]}, "prompt"),
        ({"prompt": [HELLO]}, "prompt"),
        ({"prompt": ["a"] * 33, "n": 2}, "prompt"),
        ({"messages": []}, "messages"),
        ({"messages": ["hi"]}, "messages[0]"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages[0].role"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            "messages[0].content",
        ),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "tools"),
        ({"messages": HELLO, "response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": HELLO, "top_logprobs": 2}, "logprobs"),
        ({"messages": HELLO, "echo": True}, "echo"),
    ],
)
def test_a_bad_parameter_is_refused_by_name(up, fields, param):
    if "messages" in fields:
        status, error = up.refusal("/v1/chat/completions", fields)
    else:
        status, error = up.refusal("/v1/completions", {"prompt": "Line"} | fields)
    assert (status, error.type, error.param) == (400, "invalid_request_error", param)
    wait_until(up.is_idle)


def test_a_bad_body_is_refused(up):
    for body in (b"{", b"[]", b"\xff", b"[" * 10**5):
        assert up.refusal("/v1/completions", body)[0] == 400
    assert (
        up.refusal("/v1/completions", {"prompt": "a", "model": "other"})[1].code
        == "model_not_found"
    )
    assert up.refusal("/v1/completions", b"", **{"Content-Length": str(2**40)})[0] == 413
    assert up.refusal("/v1/completions", iter([b" " * 2**20, b" "]))[0] == 413


def test_web_pages_are_kept_out(up):
    assert up.refusal("/v1/completions", {"prompt": "a"}, Origin="https://page.test")[0] == 403
    assert up.refusal("/v1/completions", {"prompt": "a"}, Origin="null")[0] == 403
    for host in ("page.test:8000", "localhost.page.test", "127.0.0.1.page.test"):
        assert up.refusal("/v1/models", Host=host)[0] == 403
    for host in ("localhost:8000", "[::1]:8000", "127.0.0.1"):
        assert up.fetch("/v1/models", Host=host)[0] == 200


def test_an_api_key(model):
    with serving(model, api_key="secret") as up:
        assert up.client.completions.create(model="tiny/m", prompt="a").choices
        assert up.fetch("/health")[0] == 200
        for wrong in ({}, {"Authorization": "Bearer secre"}, {"Authorization": "Bearer é"}):
            assert up.refusal("/v1/models", **wrong)[0] == 401
            assert up.refusal("/v1/completions", {"prompt": "a"}, **wrong)[0] == 401


def test_past_the_limits_a_request_is_refused_at_once(model):
    with serving(model, queue=3, cache_tokens=364) as up:
        status, error = up.refusal("/v1/completions", {"prompt": "a" * 190, "max_tokens": 11})
        assert (status, error.code) == (400, "context_length_exceeded")
        assert "cache holds 200" in error.message
        assert up.refusal("/v1/completions", {"prompt": "a", "n": 4})[0] == 400

        up.decoder.gate.clear()
        up.server.values.most = 100
        held = [up.send("/v1/completions", {"prompt": "a" * 30, "n": 2})]
        wait_until(lambda: up.server.values.held == 60)
        assert up.refusal("/v1/completions", {"prompt": "a" * 50})[0] == 429
        assert up.refusal("/v1/completions", {"prompt": "a", "logprobs": 20})[0] == 400
        held.append(up.send("/v1/completions", {"prompt": "a"}))
        wait_until(lambda: up.server.values.held == 61)
        with pytest.raises(openai.RateLimitError):
            up.client.completions.create(model="tiny/m", prompt="a")
        assert up.fetch("/health")[0] == 200
        up.decoder.gate.set()
        for connection in held:
            with contextlib.closing(connection):
                assert connection.getresponse().status == 200


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_frees_its_cache(model, stream):
    with serving(model) as up:
        up.decoder.delay = 0.01
        asked = {"prompt": [1], "max_tokens": 1000, "temperature": 0, "stream": stream}
        connection = up.send("/v1/completions", asked)
        wait_until(lambda: up.scheduler.running)
        (sequence,) = up.scheduler.running
        connection.close()
        wait_until(up.is_idle)
        assert sequence.finish_reason is None and not up.scheduler._kept


def test_a_reply_keeps_its_place_until_it_has_been_read(up):
    """It is larger than the sockets' buffers."""
    asked = {"prompt": [1] * 1000, "echo": True, "logprobs": 20, "max_tokens": 0, "n": 20}
    with contextlib.closing(up.send("/v1/completions", asked)) as connection:
        response = connection.getresponse()
        assert up.fetch("/health")[0] == 200
        assert up.server.choices.held == 20
        assert len(response.read()) > 10**7
    wait_until(up.is_idle)


def test_a_failed_step_ends_its_requests_and_not_the_server(up):
    asked = {"model": "tiny/m", "prompt": "a"}
    up.decoder.error = MemoryError("out of memory")
    with pytest.raises(openai.InternalServerError, match="out of memory"):
        up.client.completions.create(**asked)
    up.decoder.error = MemoryError("out of memory")
    with pytest.raises(openai.APIError, match="out of memory"):
        list(up.client.completions.create(**asked, stream=True))
    assert up.client.completions.create(**asked).choices


def test_shutting_down_tells_the_replies_that_it_cuts(model):
    with serving(model, grace=0) as up:
        up.decoder.delay = 0.05
        asked = {"model": "tiny/m", "prompt": [1], "max_tokens": 1000, "temperature": 0}
        stream = up.client.completions.create(**asked, stream=True)
        up.server.should_exit = True
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)


def mixed_request(draw):
    start = draw.choice([0, 1000, 2000])
    text = TEXT[start : start + draw.choice([1, 40, 200])] + str(draw.randrange(9))
    asked = {"model": "tiny/m", "max_tokens": draw.choice([1, 8, 30]), "seed": draw.randrange(4)}
    asked |= {"temperature": draw.choice([0, 0.4, 1]), "top_p": draw.choice([1, 0.8])}
    asked |= {"stream": draw.random() < 0.5, "stop": draw.choice([None, "e", ["ab", "L"]])}
    if draw.random() < 0.5:
        messages = [{"role": "user", "content": text}]
        return asked | {"messages": messages, "logprobs": True, "top_logprobs": 2}
    return asked | {"prompt": text, "logprobs": 2, "echo": draw.random() < 0.2}


def answer(client, asked):
    """The text, the log-probabilities and the finish reason."""
    endpoint = client.chat.completions if "messages" in asked else client.completions
    body = endpoint.with_raw_response.create(**asked).http_response.read().decode()
    parts = (
        [part[len("data: ") :] for part in body.split("\n\n")[:-2]] if asked["stream"] else [body]
    )
    text, logprobs = "", {}
    for part in parts:
        (choice,) = json.loads(part)["choices"]
        message = choice.get("message") or choice.get("delta")
        text += message["content"] if message else choice["text"]
        for name, values in choice["logprobs"].items():
            logprobs.setdefault(name, []).extend(values or ())
    return text, logprobs, choice["finish_reason"]


def count_live(kind):
    gc.collect()
    return sum(type(each) is kind for each in gc.get_objects())


def test_200_requests_under_load_get_what_they_get_alone(model):
    draw, budget = random.Random(0), 1500
    requests = [mixed_request(draw) for _ in range(200)]
    with serving(model) as up:
        alone = []
        for asked in requests:
            alone.append(answer(up.client, asked))
            wait_until(up.is_idle)
            up.scheduler._kept.clear()
    assert len({text for text, _, _ in alone}) > 100

    before, steps = count_live(Sequence), []
    with serving(model, cache_tokens=budget) as up:

        def note():
            slots = [*up.scheduler.running.values(), *up.scheduler._kept]
            held = sum(slot.cache.nbytes for slot in slots)
            steps.append((len(up.scheduler.running), len(up.scheduler.waiting), held))

        def client(index):
            if index % 5 == 0:
                long = requests[index] | {"max_tokens": 600, "stop": None, "stream": True}
                path = "/v1/chat/completions" if "messages" in long else "/v1/completions"
                with contextlib.closing(up.send(path, long)) as connection:
                    connection.getresponse().read(index % 2)
            return answer(up.client, requests[index])

        up.decoder.after_step, up.decoder.delay = note, 0.001
        with concurrent.futures.ThreadPoolExecutor(16) as pool:
            assert list(pool.map(client, range(200))) == alone
        wait_until(up.is_idle)
        running, waiting, held = map(max, zip(*steps, strict=True))
        assert running > 3 and waiting > 3 and held <= budget * TOKEN_BYTES
        # The engine's loop may still name the last step's sequences.
        assert count_live(Sequence) <= before + running


def test_the_fingerprint_follows_what_fixes_the_bits(folder, tmp_path):
    moved = shutil.copytree(folder, tmp_path / "moved")
    seen = [serve.fingerprint(llm.load(folder))]
    st.set_num_threads(1)
    assert serve.fingerprint(llm.load(moved)) == seen[0]
    seen.append(serve.fingerprint(llm.load(moved, "float32")))
    edit_json(moved / "config.json", lambda config: config.update(rms_norm_eps=0.1))
    seen.append(serve.fingerprint(llm.load(moved)))
    (moved / "chat_template.jinja").write_text("other")
    seen.append(serve.fingerprint(llm.load(moved)))
    weights = bytearray((moved / "model.safetensors").read_bytes())
    weights[-2] ^= 1
    (moved / "model.safetensors").write_bytes(weights)
    seen.append(serve.fingerprint(llm.load(moved)))
    assert len(set(seen)) == 5


def test_another_address_needs_a_key_or_a_flag(folder, capsys, monkeypatch):
    """No socket is opened here."""

    def refuse(address, **_):
        raise OSError(f"would listen on {address[0]}")

    def complaint(*options):
        assert main(["serve", str(folder), *options]) == 1
        return capsys.readouterr().err

    monkeypatch.setattr(socket, "create_server", refuse)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    monkeypatch.delenv("SLANTILE_API_KEY", raising=False)
    assert "would listen on 127.0.0.1" in complaint()
    assert "set SLANTILE_API_KEY" in complaint("--host", "0.0.0.0")
    assert "would listen on 0.0.0.0" in complaint("--host", "0.0.0.0", "--no-api-key")
    monkeypatch.setenv("SLANTILE_API_KEY", "")
    assert "is empty" in complaint("--host", "0.0.0.0")
    monkeypatch.setenv("SLANTILE_API_KEY", "secret")
    assert "would listen on 0.0.0.0" in complaint("--host", "0.0.0.0")


@contextlib.contextmanager
def command(folder, *options):
    """`slantile serve` where PyTorch cannot be imported, and what it first prints."""
    code = "import sys; sys.modules['torch'] = None; import slantile.__main__"
    with subprocess.Popen(
        [sys.executable, "-c", code, "serve", folder, "--port", "0", "--json", *options],
        env=environment(SLANTILE_API_KEY=None),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process, json.loads(process.stdout.readline())
        finally:
            process.kill()


def test_the_command_logs_no_prompt_and_finishes_its_replies_at_sigterm(folder, model):
    with command(folder, "--name", "m") as (process, about), client_of(about["url"]) as client:
        asked = {"model": "m", "prompt": "private", "max_tokens": 300, "temperature": 0}
        with pytest.raises(openai.BadRequestError):
            client.completions.create(**asked, best_of=2)
        stream = client.completions.create(**asked, stream=True)
        process.send_signal(signal.SIGTERM)
        chunks = list(stream)
        assert (process.communicate(timeout=60), process.returncode) == (("", ""), 0)
    assert (
        "".join(c.choices[0].text for c in chunks)
        == model.generate("private", max_tokens=300)[0].text
    )
    assert chunks[0].system_fingerprint == about["fingerprint"] == serve.fingerprint(model)
