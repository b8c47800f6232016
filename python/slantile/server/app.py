"""The routes, who may call them, and how much they take on."""

import asyncio
import concurrent.futures
import contextlib
import functools
import hmac
import ipaddress
import json
import socket
import time
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from slantile.llm.sequence import Reply
from slantile.llm.session import Session
from slantile.server.engine import Engine, Events
from slantile.server.replies import Formatter, Spelling
from slantile.server.requests import ApiError, Request, parse

# The weight of all requests that have been accepted.
MOST_HELD = 2**22
_BODY_SECONDS = 30
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_dumps = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def _json(value: object, status: int = 200, headers: Any = None) -> Response:
    return Response(_dumps(value), status, headers, "application/json")


def _error(_: object, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        refusal = ApiError(error.detail, status=error.status_code)
        return _json(refusal.body, refusal.status, error.headers)
    if not isinstance(error, ApiError):
        error = ApiError("the server failed", status=500)
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
    return _json(error.body, error.status, headers.get(error.status))


def _is_local(host: str) -> bool:
    """Whether a Host header names this machine in a way that no site can take for its own."""
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name.lower() == "localhost"


class _Guard:
    """Keeps out web pages, and those without the key."""

    def __init__(self, app: ASGIApp, key: str | None, is_loopback: bool) -> None:
        self._app, self._key, self._is_loopback = app, key, is_loopback

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        if "origin" in headers:
            return ApiError("requests from web pages are refused", status=403)
        if self._key is None:
            # A page can point its own site's name at the loopback address.
            if self._is_loopback and not _is_local(headers.get("host", "localhost")):
                return ApiError("without an API key, the host must be localhost", status=403)
            return None
        scheme, _, key = headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(key.strip().encode("latin-1"), self._key.encode())
        if path == "/health" or (is_right and scheme.lower() == "bearer"):
            return None
        return ApiError("the API key is missing or wrong", None, "invalid_api_key", 401)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (_error(None, refusal) if refusal else self._app)(scope, receive, send)


class _Allowance:
    """Something of which the accepted requests may together hold only so much."""

    def __init__(self, most: int, what: str) -> None:
        self.most, self.held, self._what = most, 0, what

    @contextlib.contextmanager
    def taking(self, amount: int, beside: int = 0) -> Iterator[None]:
        """`beside` is what the request holds already."""
        if amount + beside > self.most:
            raise ApiError(
                f"the request needs {amount + beside} {self._what}; the limit is {self.most}"
            )
        if self.held + amount > self.most:
            message = f"the server holds its limit of {self.most} {self._what}; try again later"
            raise ApiError(message, None, "rate_limit_exceeded", 429)
        self.held += amount
        try:
            yield
        finally:
            self.held -= amount


async def _notice_leaving(receive: Receive, events: Events) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    events.put_nowait(ClientDisconnect())


async def _next_piece(events: Events) -> tuple[int, Reply]:
    if isinstance(event := await events.get(), Exception):
        raise event
    return event


async def _stream(request: Request, events: Events, formatter: Formatter, send: Send) -> None:
    async def write(*data: str, more: bool = True) -> None:
        body = "".join(f"data: {each}\n\n" for each in data).encode()
        await send({"type": "http.response.body", "body": body, "more_body": more})

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    left = len(request.sequences)
    try:
        while left:
            index, piece = await _next_piece(events)
            left -= piece.finish_reason is not None
            await write(_dumps(formatter.chunk(formatter.choice(index, piece))))
    except ApiError as error:
        await write(_dumps(error.body), more=False)
        return
    usage = [_dumps(formatter.with_usage([]))] if request.include_usage else []
    await write(*usage, "[DONE]", more=False)


async def _send_whole(request: Request, events: Events, formatter: Formatter, send: Send) -> None:
    replies = dict([await _next_piece(events) for _ in request.sequences])
    whole = _json(formatter.with_usage([formatter.choice(i, replies[i]) for i in sorted(replies)]))
    await send({"type": "http.response.start", "status": 200, "headers": whole.raw_headers})
    # A second message waits until the client has read the first, so its memory stays counted.
    await send({"type": "http.response.body", "body": whole.body, "more_body": True})
    await send({"type": "http.response.body"})


class Server(uvicorn.Server):
    """`run([listener])` serves until SIGTERM, or until `should_exit` is set."""

    def __init__(
        self,
        session: Session,
        *,
        name: str,
        fingerprint: str,
        queue: int,
        api_key: str | None = None,
        is_loopback: bool = True,
        grace: float = 5,
    ) -> None:
        self.session, self.engine = session, Engine(session.scheduler)
        self.most_bytes = max(2**20, 16 * session.limits.longest)
        self.choices = _Allowance(queue, "choices")
        self.values = _Allowance(MOST_HELD, "tokens of prompts and log-probabilities")
        self._name, self._grace = name, grace
        self._card = {"id": name, "object": "model", "created": int(time.time())}
        self._card["owned_by"] = "slantile"
        spelling = Spelling(session.model.tokenizer)
        self._formatter = functools.partial(
            Formatter, name=name, fingerprint=fingerprint, spelling=spelling
        )
        # Tokenising takes many times a text's memory, so one request at a time does it.
        self._parser = concurrent.futures.ThreadPoolExecutor(1, "slantile-parser")
        routes = [
            Route("/health", self._health),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            Route("/v1/completions", self._completions, methods=["POST"]),
            Route("/v1/chat/completions", self._completions, methods=["POST"]),
        ]
        handlers = dict.fromkeys((ApiError, HTTPException, Exception), _error)
        config = uvicorn.Config(
            _Guard(Starlette(routes=routes, exception_handlers=handlers), api_key, is_loopback),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            limit_concurrency=4 * queue + 64,
            timeout_graceful_shutdown=int(grace) + 5,
        )
        super().__init__(config)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        self.engine.start()
        await super().startup(sockets)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._grace, self.engine.close)
        await super().shutdown(sockets)
        self.engine.close()
        self.engine.join()
        self._parser.shutdown(cancel_futures=True)

    async def _health(self, _: HttpRequest) -> Response:
        if not self.engine.is_alive:
            raise ApiError("the server is shutting down", status=503)
        return _json({"status": "ok"})

    async def _models(self, _: HttpRequest) -> Response:
        return _json({"object": "list", "data": [self._card]})

    async def _model(self, http: HttpRequest) -> Response:
        if http.path_params["name"] != self._name:
            raise ApiError(f"only {self._name!r} is served here", "model", "model_not_found", 404)
        return _json(self._card)

    async def _read_body(self, http: HttpRequest) -> bytes:
        body, stated = bytearray(), int(http.headers.get("content-length", 0))
        chunks = http.stream()
        while max(stated, len(body)) <= self.most_bytes:
            if (chunk := await anext(chunks, None)) is None:
                return bytes(body)
            body += chunk
        raise ApiError(f"the body has more than {self.most_bytes} bytes", status=413)

    async def _parse(self, http: HttpRequest) -> Request:
        try:
            body = await asyncio.wait_for(self._read_body(http), _BODY_SECONDS)
        except TimeoutError:
            raise ApiError(f"the body took more than {_BODY_SECONDS} s", status=408) from None
        is_chat = http.scope["path"].endswith("/chat/completions")
        return await asyncio.get_running_loop().run_in_executor(
            self._parser, parse, body, is_chat, self.session, self._name
        )

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect), contextlib.ExitStack() as held:
            held.enter_context(self.choices.taking(1))
            request = await self._parse(HttpRequest(scope, receive))
            held.enter_context(self.choices.taking(len(request.sequences) - 1, beside=1))
            held.enter_context(self.values.taking(request.weight()))
            events = held.enter_context(self.engine.running(request))
            held.callback(asyncio.create_task(_notice_leaving(receive, events)).cancel)
            formatter = self._formatter(request)
            if request.stream:
                await _stream(request, events, formatter, send)
            else:
                await _send_whole(request, events, formatter, send)

    async def _completions(self, _: HttpRequest) -> Any:
        """A request holds its place until its last byte is sent, so the response does it all."""
        return self._answer
