"""`slantile quantize`: turns a model into a quantised checkpoint."""

import argparse
import dataclasses
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING

from rich.progress import TaskID

from slantile._model_settings import CHOICES, Settings
from slantile.cli import common, model_common

if TYPE_CHECKING:
    from slantile.models import Progress

_HELP = {
    "scheme": "the bits of weights and of activations; mxfp4 is 4-bit floats for both",
    "bits": "w4a8's mean bits for a weight: the most sensitive layers get more than 4",
    "transform": "what flattens a layer's input: a learned transform, a random rotation or none",
    "rounding": "how weights are rounded: with error compensation (GPTQ), or to the nearest code",
    "samples": "sequences to calibrate on",
    "length": "tokens in each sequence",
    "steps": "steps of training for each transform",
    "seed": "the seed of all random choices",
}
_SECONDS_BETWEEN_LINES = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    model_common.add_model_options(parser, "the model to quantise")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="DIR", help="a new folder"
    )
    parser.add_argument(
        "--text",
        type=Path,
        metavar="FILE",
        help="UTF-8 text to calibrate on (default: the model's own)",
    )
    for name, default in dataclasses.asdict(Settings()).items():
        parser.add_argument(
            f"--{name}",
            type=type(default),
            default=default,
            choices=CHOICES.get(name),
            metavar=None if name in CHOICES else "N",
            help=f"{_HELP[name]} (default: {default})",
        )
    parser.add_argument("--force", action="store_true", help="replace an earlier checkpoint in DIR")
    common.add_json(parser)


def _duration(seconds: float) -> str:
    return f"{seconds:.0f} s" if seconds < 100 else f"{seconds / 60:.0f} min"


class _Display:
    def __init__(self) -> None:
        self.bars = model_common.progress_bars()
        self._phases: dict[str, tuple[TaskID, float, float]] = {}
        self._last_line = time.monotonic()

    def __call__(self, progress: "Progress") -> None:
        phase, done, total, error = progress
        now = time.monotonic()
        if phase not in self._phases:
            for earlier in self.bars.task_ids:
                self.bars.remove_task(earlier)
            self._phases[phase] = self.bars.add_task(phase, total=total), now, done
        task, started, first = self._phases[phase]
        self.bars.update(task, completed=done)
        if error is not None:
            line = f"block {done:.0f} of {total}: error {error:.2%}"
        elif self.bars.disable and now - self._last_line > _SECONDS_BETWEEN_LINES and done > first:
            line = f"{phase}: {done / total:.0%}"
        else:
            return
        left = (now - started) / (done - first) * (total - done)
        self.bars.console.print(
            f"{line}, about {_duration(left)} of {phase} left" if left else line
        )
        self._last_line = now


def run(args: argparse.Namespace) -> int:
    settings = Settings(**{name: getattr(args, name) for name in _HELP})
    model_common.import_torch()
    from slantile import models

    display, started = _Display(), time.monotonic()
    try:
        with display.bars:
            about = models.quantize(
                args.model,
                args.output,
                settings,
                text=args.text,
                device=args.device,
                force=args.force,
                report=display,
            )
    except KeyboardInterrupt:
        print("slantile: interrupted; the same command resumes", file=sys.stderr)
        raise
    size = sum(file.stat().st_size for file in args.output.rglob("*") if file.is_file())
    seconds = time.monotonic() - started
    if args.json:
        common.print_json({"output": str(args.output), "bytes": size, "seconds": seconds, **about})
    else:
        print(
            f"wrote {args.output}: {settings.scheme}, {common.format_bytes(size)}, calibrated on "
            f"{about['tokens']} tokens in {_duration(seconds)}"
        )
    return 0
