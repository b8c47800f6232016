"""`slantile eval`."""

import argparse
import functools
import statistics
import sys
from pathlib import Path
from typing import Any

from slantile.cli import common, model_common

_PROMPT_TOKENS, _NEW_TOKENS, _TIMING_ROUNDS = 512, 16, 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_common.add_model_options(parser, "quantised or not")
    parser.add_argument("--text", type=Path, required=True, metavar="FILE", help="UTF-8 text")
    parser.add_argument(
        "--samples",
        type=common.size,
        default=16,
        metavar="N",
        help="sequences from it (default: 16)",
    )
    parser.add_argument(
        "--length",
        type=common.size,
        default=1024,
        metavar="N",
        help="tokens in each (default: 1024)",
    )
    beside = parser.add_mutually_exclusive_group()
    beside.add_argument("--original", metavar="MODEL", help="default: the one that was quantised")
    beside.add_argument("--alone", action="store_true", help="leave out the original")
    parser.add_argument("--simulate", action="store_true", help="add a row for simulated rounding")
    common.add_json(parser)


def _recorded_original(folder: Path) -> str | None:
    from slantile.models import checkpoint

    if not (folder / checkpoint.MANIFEST).exists():
        return None
    about = checkpoint.read_manifest(folder).get("about")
    name: str = checkpoint.field(folder / checkpoint.MANIFEST, about, "original", str)
    if not name.startswith("./"):
        return name
    if (folder / name).is_dir():
        return str(folder / name)
    print("slantile: the original model has moved; name it with --original", file=sys.stderr)
    return None


def _measure(args: argparse.Namespace, label: str, folder: Path, tokens: Any) -> dict[str, float]:
    from slantile.models import evaluation, load, text

    model = load(folder, device=args.device, simulate=label == "simulated")
    text.check_vocabulary(tokens, model.config)
    with model_common.progress_bars() as bars:
        advance = functools.partial(bars.advance, bars.add_task(label, total=len(tokens)))
        figures = {"perplexity": evaluation.perplexity(model, tokens, advance)}
    if label != "simulated":
        prompt = tokens[:1, :_PROMPT_TOKENS]
        rounds = [evaluation.speed(model, prompt, _NEW_TOKENS) for _ in range(_TIMING_ROUNDS)]
        figures["prefill_tokens_per_second"] = statistics.median(r.prefill for r in rounds)
        figures["decode_tokens_per_second"] = statistics.median(r.decode for r in rounds)
    return figures


def _print_table(rows: dict[str, dict[str, float]]) -> None:
    print(f"{'':10}{'perplexity':>19}{'prefill tokens/s':>21}{'decode tokens/s':>21}")
    for label, figures in rows.items():
        cells = []
        for name, value in figures.items():
            compared = "original" in rows and label != "original"
            ratio = f" ({value / rows['original'][name]:.3f}x)" if compared else ""
            cells.append(f"{value:.{3 if name == 'perplexity' else 1}f}{ratio}")
        print(f"{label:10}" + "  ".join(f"{cell:>19}" for cell in cells))


def run(args: argparse.Namespace) -> int:
    if args.length < 16:
        raise ValueError(f"--length is {args.length}; expected at least 16")
    model_common.import_torch()
    from slantile.models import architecture, loading, storage, text

    content = text.read_text(args.text)
    folder = storage.locate(args.model)
    config = architecture.skeleton(folder, loading.open_reader(folder).tensors.blocks()).config
    length, quantized = text.longest_sequence(config, args.length), loading.is_quantized(folder)

    def tokens_for(model: Path) -> Any:
        return text.sequences(
            content, args.text, storage.load_tokenizer(model), args.samples, length
        )

    tokens, folders = tokens_for(folder), {"quantised" if quantized else "model": folder}
    if args.simulate:
        if not quantized:
            raise ValueError(f"{folder} is not quantised, so there is nothing to simulate")
        folders["simulated"] = folder
    if not args.alone and (original := args.original or _recorded_original(folder)):
        folders["original"] = storage.locate(original)
        if not tokens_for(folders["original"]).equal(tokens):
            raise ValueError(f"{original} has another tokenizer, so perplexities would not compare")

    rows = {label: _measure(args, label, path, tokens) for label, path in folders.items()}
    if args.json:
        common.print_json({"samples": tokens.shape[0], "length": tokens.shape[1], **rows})
    else:
        _print_table(rows)
        print(f"on {tokens.shape[0]} sequences of {tokens.shape[1]} tokens")
    return 0
