"""`slantile eval`: measures a model's size, accuracy and speed, beside its original's."""

import argparse
import functools
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

from slantile import _folders
from slantile._checkpoint import MANIFEST, field, read_manifest
from slantile._text import read_spread
from slantile.cli import common, model_common
from slantile.llm import evaluation
from slantile.llm.session import TextModel

_PROMPT_TOKENS, _NEW_TOKENS, _TIMING_ROUNDS = 512, 16, 3
# The columns of the table: a figure's heading and format, and whether to give its ratio too.
_COLUMNS: dict[str, tuple[str, Callable[[float], str], bool]] = {
    "tensor_bytes": ("MiB", lambda value: f"{value / 2**20:.1f}", False),
    "perplexity": ("perplexity", "{:.3f}".format, True),
    "kl_divergence": ("KL", "{:.4f}".format, False),
    "same_top_token": ("same top", "{:.1%}".format, False),
    "prefill_tokens_per_second": ("prefill tokens/s", "{:.1f}".format, True),
    "decode_tokens_per_second": ("decode tokens/s", "{:.1f}".format, True),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_common.add_model_options(parser, "a model, quantised or not")
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="UTF-8 text")
    parser.add_argument(
        "--samples",
        type=common.size,
        default=16,
        metavar="N",
        help="sequences to take from the text (default: 16)",
    )
    parser.add_argument(
        "--length",
        type=common.size,
        default=1024,
        metavar="N",
        help="tokens in each sequence (default: 1024)",
    )
    beside = parser.add_mutually_exclusive_group()
    beside.add_argument("--original", metavar="MODEL", help="default: the one that was quantised")
    beside.add_argument("--alone", action="store_true", help="leave out the original")
    parser.add_argument("--simulate", action="store_true", help="add a row for simulated rounding")
    common.add_json(parser)


def _find_original(folder: Path, named: str | None) -> Path | None:
    """The folder of the model to compare with: the one `named`, or the one that was quantised."""
    path = folder / MANIFEST
    if not path.exists():
        return _folders.locate(named) if named else None
    about = field(path, {"about": {}} | read_manifest(folder), "about", dict)
    name: str = named or field(path, about, "original", str)
    if named:
        original = _folders.locate(named)
    elif not name.startswith("./"):
        revision = field(path, about, "revision", str, type(None))
        original = _folders.locate(name, revision)
    elif not (original := folder / name).is_dir():
        print("slantile: the original model has moved; name it with --original", file=sys.stderr)
        return None

    digest = about.get("model")
    if digest and digest != _folders.model_digest(_folders.open_reader(original).tensors):
        problem = f"{original} has other weights or another config than {folder} was made from"
        if not named:
            raise ValueError(f"{problem}; name the original with --original, or pass --alone")
        print(f"slantile: {problem}", file=sys.stderr)
    return original


def _speed(model: TextModel, tokens: list[int]) -> dict[str, float]:
    new = min(_NEW_TOKENS, model.context // 2)
    prompt = tokens[: min(_PROMPT_TOKENS, model.context - new)]
    rounds = [evaluation.speed(model.decoder, prompt, new) for _ in range(_TIMING_ROUNDS)]
    return {
        "prefill_tokens_per_second": statistics.median(each.prefill for each in rounds),
        "decode_tokens_per_second": statistics.median(each.decode for each in rounds),
    }


def _measure(
    args: argparse.Namespace, folders: dict[str, Path], content: str
) -> tuple[list[list[int]], dict[str, dict[str, float]]]:
    """The sequences, and each model's figures on them."""
    # A 16-bit model is judged in float32, as a reference must be, but timed as it runs by default.
    exact = {"model", "original"} if args.device in (None, "cpu") else set()
    models = {
        label: model_common.load(
            folder, args.device, "float32" if label in exact else None, label == "simulated"
        )
        for label, folder in folders.items()
    }
    length = min(args.length, *(model.context for model in models.values()))
    tokens, *others = (
        evaluation.sequences(content, args.text, model.tokenizer, args.samples, length)
        for model in models.values()
    )
    if any(other != tokens for other in others):
        raise ValueError(f"{folders['original']} has another tokenizer, so it would not compare")
    vocabulary, *sizes = {model.description.vocabulary for model in models.values()}
    if sizes:
        raise ValueError(f"{folders['original']} has another vocab_size, so it would not compare")
    if (largest := max(map(max, tokens))) >= vocabulary:
        raise ValueError(f"the tokenizer gives token {largest}, but the model has {vocabulary}")

    with model_common.progress_bars() as bars:
        rows = evaluation.compare(
            {label: evaluation.predictor(model.decoder) for label, model in models.items()},
            tokens,
            "original" if "original" in models else None,
            functools.partial(bars.advance, bars.add_task("evaluating", total=len(tokens))),
        )
    models.pop("simulated", None)
    for label in models:
        if label in exact:
            models[label] = model_common.load(folders[label], args.device, None)
        rows[label]["tensor_bytes"] = _folders.open_reader(folders[label]).tensors.nbytes()
        rows[label] |= _speed(models[label], tokens[0])
    return tokens, rows


def _print_table(rows: dict[str, dict[str, float]]) -> None:
    columns = [[f"{label:9}" for label in ("", *rows)]]
    original = rows.get("original")
    for name, (heading, formatted, has_ratio) in _COLUMNS.items():
        cells = [formatted(row[name]) if name in row else "" for row in rows.values()]
        for index, row in enumerate(rows.values()):
            if has_ratio and original and row is not original and name in row:
                cells[index] += f" ({row[name] / original[name]:.3f}x)"
        if any(cells):
            width = max(map(len, (heading, *cells)))
            columns.append([cell.rjust(width) for cell in (heading, *cells)])
    for line in zip(*columns, strict=True):
        print("  ".join(line).rstrip())


def run(args: argparse.Namespace) -> int:
    if args.length < 16:
        raise ValueError(f"--length is {args.length}; expected at least 16")
    content = read_spread(args.text, args.samples, args.length)
    folder = _folders.locate(args.model)
    quantized = _folders.is_quantized(folder)
    folders = {"quantised" if quantized else "model": folder}
    if args.simulate:
        if not quantized:
            raise ValueError(f"{folder} is not quantised, so there is nothing to simulate")
        folders["simulated"] = folder
    if not args.alone and (original := _find_original(folder, args.original)):
        folders["original"] = original

    tokens, rows = _measure(args, folders, content)
    if args.json:
        common.print_json({"samples": len(tokens), "length": len(tokens[0]), **rows})
    else:
        _print_table(rows)
        print(f"on {len(tokens)} sequences of {len(tokens[0])} tokens")
    return 0
