"""What `quantize`, `eval` and `generate` share."""

import argparse
import importlib.util

from rich import progress
from rich.console import Console

import slantile as st


def add_model_options(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help=f"{help}: a folder, or OWNER/NAME on the hub"
    )
    parser.add_argument("--device", help="cpu or cuda[:N] (default: cuda if slantile can use it)")


def import_torch() -> None:
    """Checks for the extra, and gives torch the threads that slantile has."""
    for package in ("torch", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise ValueError(f"this needs the package {package}: pip install 'slantile[models]'")
    import torch
    import transformers

    torch.set_num_threads(st.info()["threads"])
    transformers.logging.set_verbosity_error()


def progress_bars() -> progress.Progress:
    """On standard error. Bars show on a terminal only; lines printed to its console always do."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        console=console,
        disable=not console.is_terminal,
        transient=True,
        refresh_per_second=1,
        speed_estimate_period=3600,
    )
