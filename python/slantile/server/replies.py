"""Puts replies into OpenAI's shapes, whole or as the chunks of a stream."""

import functools
import time
import uuid
from typing import Any

from slantile.llm.sequence import Logprob, Reply
from slantile.llm.tokenizer import TextStream, Tokenizer
from slantile.server.requests import Request

# JSON has no infinity, so OpenAI gives an impossible token this log-probability.
_IMPOSSIBLE = -9999.0


class Spelling:
    """How the API shows each token."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.of = functools.cache(self._spell)

    def _spell(self, token: int) -> tuple[str, bytes]:
        raw = self.tokenizer.token_bytes(token)
        try:
            return raw.decode(), raw
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw), raw


class _Offsets:
    """Follows where in a text each next token starts."""

    def __init__(self, tokenizer: Tokenizer, before: list[int], start: int) -> None:
        self._stream, self._final = TextStream(tokenizer, before), start

    def of(self, token: int) -> int:
        offset = self._final + len(self._stream.pending.rstrip("\ufffd"))
        self._final += len(self._stream.push(token))
        return offset


class Formatter:
    """For one request. A choice's pieces must come in order."""

    def __init__(self, request: Request, name: str, fingerprint: str, spelling: Spelling) -> None:
        self._request, self._spelling, self._tokenizer = request, spelling, spelling.tokenizer
        self._started: set[int] = set()
        self._offsets: dict[int, _Offsets] = {}
        self._written = 0
        kind = "chat.completion" + ".chunk" * request.stream
        self._head = {
            "id": ("chatcmpl-" if request.is_chat else "cmpl-") + uuid.uuid4().hex,
            "object": kind if request.is_chat else "text_completion",
            "created": int(time.time()),
            "model": name,
            "system_fingerprint": fingerprint,
            "seed": request.options.seed,
        }

    def _chat_entry(self, token: int, logprob: float) -> dict[str, Any]:
        text, raw = self._spelling.of(token)
        return {"token": text, "logprob": max(logprob, _IMPOSSIBLE), "bytes": list(raw)}

    def _chat_choice(self, piece: Reply, is_first: bool) -> dict[str, Any]:
        logprobs = None
        if self._request.options.logprobs is not None:
            content = [
                self._chat_entry(token, logprob)
                | {"top_logprobs": [self._chat_entry(*other) for other in top]}
                for token, logprob, top in piece.logprobs
            ]
            logprobs = {"content": content, "refusal": None}
        message = {"content": piece.text} | (
            {"role": "assistant", "refusal": None} if is_first else {}
        )
        return {"delta" if self._request.stream else "message": message, "logprobs": logprobs}

    def _likeliest(self, scored: Logprob) -> dict[str, float]:
        """The likeliest tokens and the chosen one. Of two that look alike, the likelier stays."""
        found: dict[str, float] = {}
        for token, logprob in (*scored.top, (scored.token, scored.logprob)):
            found.setdefault(self._spelling.of(token)[0], max(logprob, _IMPOSSIBLE))
        return found

    def _text_choice(self, index: int, piece: Reply, is_first: bool) -> dict[str, Any]:
        request, text, offsets, first = self._request, piece.text, [], []
        has_logprobs = request.options.logprobs is not None
        if is_first and (request.echo or has_logprobs):
            sequence, given = request.sequences[index], request.texts[index]
            prompt = sequence.tokens[: sequence.prompt_length]
            shown = self._tokenizer.decode(prompt) if given is None else given
            self._offsets[index] = _Offsets(self._tokenizer, prompt, len(shown))
            text = shown + text if request.echo else text
            if request.options.score_prompt:
                first = prompt[:1]  # Nothing predicts it, so its log-probability is null.
                if given is None:
                    offsets = list(map(_Offsets(self._tokenizer, [], 0).of, prompt))
                else:
                    offsets = self._tokenizer.offsets(given)
        if not has_logprobs:
            return {"text": text, "logprobs": None}
        scored, none = piece.prompt_logprobs + piece.logprobs, [None] * len(first)
        logprobs = {
            "tokens": [self._spelling.of(t)[0] for t in (*first, *(s.token for s in scored))],
            "token_logprobs": [*none, *(max(each.logprob, _IMPOSSIBLE) for each in scored)],
            "top_logprobs": [*none, *map(self._likeliest, scored)],
            "text_offset": [*offsets, *map(self._offsets[index].of, piece.tokens)],
        }
        return {"text": text, "logprobs": logprobs}

    def choice(self, index: int, piece: Reply) -> dict[str, Any]:
        is_first = index not in self._started
        self._started.add(index)
        self._written += len(piece.tokens)
        if self._request.is_chat:
            fields = self._chat_choice(piece, is_first)
        else:
            fields = self._text_choice(index, piece, is_first)
        return {"index": index, **fields, "finish_reason": piece.finish_reason}

    def chunk(self, choice: dict[str, Any]) -> dict[str, Any]:
        usage = {"usage": None} if self._request.include_usage else {}
        return {**self._head, "choices": [choice], **usage}

    def with_usage(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        read = sum(each.prompt_length for each in self._request.sequences[:: self._request.n])
        usage = {"prompt_tokens": read, "completion_tokens": self._written}
        usage["total_tokens"] = read + self._written
        return {**self._head, "choices": choices, "usage": usage}
