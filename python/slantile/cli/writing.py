"""What `generate` and `chat` share: the options of sampling, and printing a reply."""

import argparse
import math
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from slantile.cli import common, model_common

if TYPE_CHECKING:
    from slantile.llm import Reply

# A model can write what a terminal would take for a command.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_options(parser: argparse.ArgumentParser, tokens: int) -> None:
    model_common.add_model_options(parser, "a model, quantised or not")
    parser.add_argument("--system", metavar="TEXT", help="a system prompt")
    parser.add_argument(
        "--tokens",
        type=common.size,
        default=tokens,
        metavar="N",
        help=f"the most tokens of a reply (default: {tokens})",
    )
    parser.add_argument(
        "--temperature",
        type=float,
        default=0.0,
        metavar="T",
        help="default: 0, the likeliest token",
    )
    parser.add_argument(
        "--top-k", type=int, default=0, metavar="K", help="sample from the K likeliest tokens"
    )
    parser.add_argument(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="sample from the likeliest tokens that hold this share of the probability",
    )
    parser.add_argument("--seed", type=int, metavar="N", help="makes sampling repeatable")
    parser.add_argument(
        "--stop", action="append", default=[], metavar="TEXT", help="ends a reply; may be repeated"
    )
    common.add_dtype(parser, "--dtype", "the type of the activations and the cache")
    common.add_json(parser)


def sampling(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `generate`, checked before a model is loaded."""
    from slantile.llm.sequence import Options

    if not 0 <= args.temperature < math.inf:
        raise ValueError(f"--temperature is {args.temperature}; expected 0 or more")
    given = {name: getattr(args, name) for name in ("temperature", "top_k", "top_p")}
    given |= {"max_tokens": args.tokens, "stop": tuple(args.stop)}
    Options(**given, seed=args.seed or 0)
    return given | {"seed": args.seed}


def opening(args: argparse.Namespace) -> list[Any]:
    return [] if args.system is None else [{"role": "system", "content": args.system}]


def show(pieces: Iterable["Reply"]) -> str:
    """Prints a reply as it comes, and returns its text."""
    texts = []
    for piece in pieces:
        texts.append(piece.text)
        print(_CONTROLS.sub(lambda match: repr(match[0])[1:-1], piece.text), end="", flush=True)
    print(flush=True)
    return "".join(texts)


def as_json(reply: "Reply", args: argparse.Namespace) -> dict[str, Any]:
    fields = {"text": reply.text, "tokens": len(reply.tokens), "finish_reason": reply.finish_reason}
    return fields | ({"seed": reply.seed} if args.temperature else {})
