"""`slantile generate`: prints a model's reply to a prompt."""

import argparse
import math
import re
from typing import Any

from slantile import _folders
from slantile.cli import common, model_common

# A model can write what a terminal would take for a command.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_common.add_model_options(parser, "a model, quantised or not")
    parser.add_argument("prompt", metavar="PROMPT")
    parser.add_argument(
        "--tokens",
        type=common.size,
        default=256,
        metavar="N",
        help="the most tokens to write (default: 256)",
    )
    parser.add_argument(
        "--temperature",
        type=float,
        default=0.0,
        metavar="T",
        help="default: 0, the likeliest token",
    )
    parser.add_argument("--seed", type=common.size, metavar="N", help="makes sampling repeatable")
    parser.add_argument("--raw", action="store_true", help="continue PROMPT, with no chat template")
    common.add_json(parser)


def _encode(tokenizer: Any, prompt: str, raw: bool) -> Any:
    if raw or not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt", verbose=False).input_ids
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(
        chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
    ).input_ids


def run(args: argparse.Namespace) -> int:
    if not args.prompt:
        raise ValueError("the prompt is empty")
    if not (args.temperature == 0 or 1e-3 <= args.temperature < math.inf):
        raise ValueError(f"--temperature is {args.temperature}; expected 0, or at least 0.001")
    try:
        args.prompt.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not UTF-8 text") from None
    model_common.import_torch()
    import torch
    import transformers

    from slantile.models import load, storage, text

    folder = _folders.locate(args.model)
    model, tokenizer = load(folder, device=args.device), storage.load_tokenizer(folder)
    ids = text.check_vocabulary(_encode(tokenizer, args.prompt, args.raw), model.config)
    longest = model.config.max_position_embeddings
    if (room := longest - ids.shape[1]) < 1:
        raise ValueError(f"the prompt has {ids.shape[1]} tokens; expected fewer than {longest}")

    def show(piece: str, stream_end: bool = False) -> None:
        visible = _CONTROLS.sub(lambda match: repr(match[0])[1:-1], piece)
        print(visible, end="\n" if stream_end else "", flush=True)

    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    streamer.on_finalized_text = show
    torch.manual_seed(torch.seed() if args.seed is None else args.seed)
    with torch.inference_mode():
        written = model.generate(
            ids.to(model.device),
            attention_mask=torch.ones_like(ids, device=model.device),
            max_new_tokens=min(args.tokens, room),
            do_sample=args.temperature > 0,
            temperature=args.temperature or 1.0,
            streamer=None if args.json else streamer,
        )[0, ids.shape[1] :]
    if args.json:
        reply = tokenizer.decode(written, skip_special_tokens=True)
        common.print_json({"text": reply, "tokens": len(written)})
    return 0
