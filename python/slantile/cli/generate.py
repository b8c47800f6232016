"""`slantile generate`: prints a model's reply to a prompt, or to each prompt of a file."""

import argparse
import json
from pathlib import Path
from typing import Any

from slantile._text import read_text
from slantile.cli import common, model_common, writing


def add_arguments(parser: argparse.ArgumentParser) -> None:
    writing.add_options(parser, tokens=256)
    # With nargs="?", Python 3.11 would not find a prompt that follows an option.
    parser.add_argument("prompt", metavar="PROMPT").required = False
    parser.add_argument(
        "--prompts",
        type=Path,
        metavar="FILE",
        help="a prompt on each line; in a .jsonl file, a string or a list of messages",
    )
    parser.add_argument("--raw", action="store_true", help="continue PROMPT, with no chat template")


def _read_prompts(path: Path) -> dict[str, Any]:
    """The prompt of each line that is not blank, by a name for that line."""
    lines = enumerate(read_text(path).split("\n"), 1)
    prompts = {f"{path}, line {number}: ": line.rstrip() for number, line in lines if line.strip()}
    for where, line in prompts.items() if path.suffix.lower() == ".jsonl" else ():
        try:
            prompts[where] = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise ValueError(f"{where}not valid JSON: {error}") from None
    return prompts


def run(args: argparse.Namespace) -> int:
    from slantile.llm import Session

    if (args.prompt is None) == (args.prompts is None):
        raise ValueError("expected either a PROMPT or --prompts FILE")
    if args.prompt == "":
        raise ValueError("the prompt is empty")
    if args.raw and args.system is not None:
        raise ValueError("--system needs the chat template, which --raw leaves out")
    options = writing.sampling(args)
    given = _read_prompts(args.prompts) if args.prompts else {"": args.prompt}
    session = Session(model_common.load(args.model, args.device, args.dtype))
    is_chat = args.system is not None or (session.model.tokenizer.chat_templates and not args.raw)
    prompts = []
    for where, prompt in given.items():
        if is_chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        try:
            prompt = writing.opening(args) + prompt if isinstance(prompt, list) else prompt
            prompts.append(session.encode(prompt))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{where}{error}") from None

    if args.json:
        replies = [writing.as_json(reply, args) for reply in session.replies(prompts, **options)]
        common.print_json(replies if args.prompts else replies[0])
    elif args.prompts:
        for index, reply in enumerate(session.replies(prompts, **options)):
            print(end="\n" if index else "")
            writing.show([reply])
    else:
        writing.show(session.stream(prompts[0], **options))
    return 0
