"""Reads a text file, and takes sequences of tokens from it."""

from collections.abc import Callable
from pathlib import Path

_FEWEST_TOKENS = 16
# No tokenizer averages this many characters a token, so only that much of a text is tokenised.
_CHARACTERS_PER_TOKEN = 12


def read_text(path: Path) -> str:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from None
    if not text.strip():
        raise ValueError(f"{path} is empty; expected text")
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it holds zero bytes, as UTF-16 does")
    return text


def spread_sequences(
    text: str,
    path: Path,
    encode: Callable[[str], list[int]],
    opening: list[int],
    count: int,
    length: int,
) -> list[list[int]]:
    """At most [count, length] tokens, from places spread evenly over a text, none of them twice."""
    piece = length * _CHARACTERS_PER_TOKEN
    if len(text) > count * piece:
        starts = (len(text) // count * index for index in range(count))
        text = "".join(text[start : start + piece] for start in starts)
    ids = encode(text)
    width = min(length - len(opening), len(ids))
    if len(ids) < _FEWEST_TOKENS:
        raise ValueError(f"{path} has {len(ids)} tokens; expected at least {_FEWEST_TOKENS}")
    count = min(count, len(ids) // width)
    starts = (len(ids) // count * index for index in range(count))
    return [opening + ids[start : start + width] for start in starts]
