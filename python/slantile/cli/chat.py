"""`slantile chat`: a conversation with a model. Each turn reads only the tokens that are new."""

import argparse
import contextlib
import json
import sys
from collections.abc import Iterator

from slantile.cli import model_common, writing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    writing.add_options(parser, tokens=1024)


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        yield from (line.lstrip("\ufeff").rstrip("\r\n") for line in sys.stdin)
        return
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (It gives input() line editing and a history.)
    print("/clear forgets the chat, Ctrl-C stops a reply, and Ctrl-D ends.", file=sys.stderr)
    with contextlib.suppress(EOFError):
        while True:
            yield input("> ")
    print(file=sys.stderr)


def run(args: argparse.Namespace) -> int:
    from slantile.llm import Session

    options = writing.sampling(args)
    session = Session(model_common.load(args.model, args.device, args.dtype))
    if not session.model.tokenizer.chat_templates:
        raise ValueError(f"{args.model} has no chat template; `slantile generate` continues a text")
    messages = writing.opening(args)
    for line in filter(str.strip, _lines()):
        if line.strip() == "/clear":
            messages = writing.opening(args)
            continue
        asked = [*messages, {"role": "user", "content": line}]
        try:
            if args.json:
                (reply,) = session.generate([asked], **options)
                print(json.dumps(writing.as_json(reply, args)), flush=True)
                text = reply.text
            else:
                text = writing.show(session.stream(asked, **options))
        except (KeyboardInterrupt, ValueError) as error:
            if not sys.stdin.isatty():
                raise
            print(f"\nslantile: {str(error) or 'stopped'}; that turn is left out", file=sys.stderr)
            continue
        messages = [*asked, {"role": "assistant", "content": text}]
    return 0
