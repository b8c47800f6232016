"""Checks the body of a request, and turns it into sequences for the scheduler."""

import dataclasses
import json
import math
from typing import Any

from slantile.llm.sequence import Options, Sequence
from slantile.llm.session import Session

MOST_CHOICES = 64
_MOST_STOPS, _LONGEST_STOP, _MOST_LOGPROBS = 16, 256, 20

_SHARED = {"model", "max_tokens", "temperature", "top_p", "top_k", "seed", "stop", "n", "logprobs"}
_SHARED |= {"stream", "stream_options"}
# These only label a request for its provider.
_SHARED |= {"user", "metadata", "safety_identifier", "prompt_cache_key"}
_COMPLETION = _SHARED | {"prompt", "echo"}
_CHAT = _SHARED | {"messages", "max_completion_tokens", "top_logprobs"}
# The values, besides null, at which a parameter that is not implemented asks for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
    "suffix": ("",),
    "tools": ([],),
    "functions": ([],),
    "tool_choice": ("none", "auto"),
    "function_call": ("none", "auto"),
    "parallel_tool_calls": (True, False),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "service_tier": ("auto", "default"),
    "store": (False,),
    "verbosity": ("medium",),
    "include_obfuscation": (False,),
    "tool_calls": ([],),
    "annotations": ([],),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


class ApiError(Exception):
    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, status: int = 400
    ) -> None:
        super().__init__(message)
        self.status = status
        kind = "server_error" if status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if status == 429 else kind
        self.body = {"error": {"message": message, "type": kind, "param": param, "code": code}}


@dataclasses.dataclass(kw_only=True)
class Request:
    is_chat: bool
    options: Options
    sequences: list[Sequence]
    """One for each choice: `n` for the first prompt, then `n` for the next."""
    texts: list[str | None]
    """Each choice's prompt, if that was a string."""
    n: int
    echo: bool
    stream: bool
    include_usage: bool

    def weight(self) -> int:
        """The most that it makes the server hold, in tokens. A log-probability counts as four."""
        per_token = 0 if self.options.logprobs is None else 4 * (self.options.logprobs + 1)
        return sum(
            each.prompt_length + per_token * (each.end - (0 if self.echo else each.prompt_length))
            for each in self.sequences
        )


class _Fields:
    """A JSON object, with errors that name the parameter. Null stands for the default."""

    def __init__(self, value: object, known: set[str], name: str = "") -> None:
        if not isinstance(value, dict):
            raise ApiError(f"{name or 'the body'} is not a JSON object", name or None)
        self.values = {key: each for key, each in value.items() if each is not None}
        self.prefix = f"{name}." if name else ""
        for key, each in self.values.items():
            if key not in known and each not in _NEUTRAL.get(key, ()):
                param = f"{self.prefix}{key:.80}"
                raise ApiError(f"{param} is not supported", param, "unsupported_parameter")

    def refuse(self, key: str, expected: str) -> ApiError:
        found = f"{json.dumps(self.values[key]):.80}" if key in self.values else "missing"
        return ApiError(f"{self.prefix}{key} is {found}; expected {expected}", self.prefix + key)

    def flag(self, key: str) -> bool:
        if not isinstance(value := self.values.get(key, False), bool):
            raise self.refuse(key, "true or false")
        return value

    def number(self, key: str, default: Any, least: int, most: int, whole: bool = True) -> Any:
        if (value := self.values.get(key)) is None:
            return default
        if type(value) not in ((int,) if whole else (int, float)) or not least <= value <= most:
            raise self.refuse(
                key, f"{'an integer' if whole else 'a number'} from {least} to {most}"
            )
        return value

    def stops(self) -> tuple[str, ...]:
        given = self.values.get("stop", [])
        stops = given if isinstance(given, list) else [given]
        if len(stops) > _MOST_STOPS or not all(
            isinstance(stop, str) and len(stop) <= _LONGEST_STOP for stop in stops
        ):
            raise self.refuse(
                "stop", f"at most {_MOST_STOPS} strings of {_LONGEST_STOP} characters"
            )
        return tuple(filter(None, stops))


def _message(value: object, name: str) -> dict[str, str]:
    fields = _Fields(value, {"role", "content", "name"}, name)
    role, content = fields.values.get("role"), fields.values.get("content")
    if not isinstance(role, str) or role not in _ROLES:
        raise fields.refuse("role", f"one of {', '.join(_ROLES)}")
    if isinstance(content, list) and all(
        isinstance(part, dict) and part.get("type") == "text" and isinstance(part.get("text"), str)
        for part in content
    ):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise fields.refuse("content", "a string, or a list of parts of the type text")
    if not isinstance(fields.values.get("name", ""), str):
        raise fields.refuse("name", "a string")
    named = {"name": fields.values["name"]} if "name" in fields.values else {}
    return {"role": _ROLES[role], "content": content, **named}


def _prompts(fields: _Fields, is_chat: bool) -> list[Any]:
    if is_chat:
        if not isinstance(messages := fields.values.get("messages"), list) or not messages:
            raise fields.refuse("messages", "a list of one or more messages")
        return [[_message(each, f"messages[{index}]") for index, each in enumerate(messages)]]

    def is_prompt(value: object) -> bool:
        is_list = isinstance(value, list) and all(type(token) is int for token in value)
        return is_list or isinstance(value, str)

    if is_prompt(given := fields.values.get("prompt")):
        return [given]
    if not isinstance(given, list) or not all(map(is_prompt, given)):
        raise fields.refuse("prompt", "a string, a list of tokens, or a list of those")
    return given


def _logprobs(fields: _Fields, is_chat: bool) -> int | None:
    key = "top_logprobs" if is_chat else "logprobs"
    count: int | None = fields.number(key, None, 0, _MOST_LOGPROBS)
    if not is_chat:
        return count
    if count and not fields.flag("logprobs"):
        raise fields.refuse("logprobs", "true, since top_logprobs is given")
    return (count or 0) if fields.flag("logprobs") else None


def _encode(session: Session, prompt: Any, param: str, wanted: int) -> list[int]:
    try:
        tokens = session.tokens_of(prompt)
    except ValueError as error:
        raise ApiError(str(error), param) from None
    if len(tokens) + wanted > (longest := session.limits.longest):
        why = "model's context" if longest == session.limits.context else "server's cache"
        raise ApiError(
            f"the prompt has {len(tokens)} tokens and the reply may have {wanted}, but the {why} "
            f"holds {longest}",
            param,
            "context_length_exceeded",
        )
    return tokens


def parse(body: bytes, is_chat: bool, session: Session, name: str) -> Request:
    try:
        fields = _Fields(json.loads(body), _CHAT if is_chat else _COMPLETION)
    except (ValueError, RecursionError) as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    if (model := fields.values.get("model", name)) != name:
        message = f"the model {model!r:.80} is not served here; expected {name!r}"
        raise ApiError(message, "model", "model_not_found", 404)
    streaming = _Fields(
        fields.values.get("stream_options", {}), {"include_usage"}, "stream_options"
    )
    longest, echo, logprobs = (
        session.limits.longest,
        fields.flag("echo"),
        _logprobs(fields, is_chat),
    )
    wanted = fields.number("max_tokens", None, 0, 2**31)
    wanted = fields.number("max_completion_tokens", wanted, 0, 2**31)
    options = Options(
        max_tokens=wanted if wanted is not None else longest if is_chat else 16,
        temperature=fields.number("temperature", 1.0, 0, 2, whole=False),
        top_p=max(fields.number("top_p", 1.0, 0, 1, whole=False), math.ulp(0)),
        top_k=max(fields.number("top_k", 0, -1, 2**31), 0),
        seed=fields.number("seed", session.model.new_seed(), -(2**63), 2**63 - 1),
        stop=fields.stops(),
        logprobs=logprobs,
        score_prompt=echo and logprobs is not None,
    )
    request = Request(
        is_chat=is_chat,
        options=options,
        sequences=[],
        texts=[],
        n=fields.number("n", 1, 1, MOST_CHOICES),
        echo=echo,
        stream=fields.flag("stream"),
        include_usage=streaming.flag("include_usage"),
    )
    prompts, param = _prompts(fields, is_chat), "messages" if is_chat else "prompt"
    if (count := len(prompts) * request.n) > MOST_CHOICES:
        raise ApiError(f"the request has {count} choices; expected at most {MOST_CHOICES}", param)
    for prompt in prompts:
        tokens = _encode(session, prompt, param, 1 if wanted is None else wanted)
        for choice in range(request.n):
            own = dataclasses.replace(options, seed=options.seed + choice)
            request.sequences.append(Sequence(session.model.tokenizer, tokens, own, longest))
            request.texts.append(prompt if isinstance(prompt, str) else None)
    return request
