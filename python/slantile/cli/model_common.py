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
    parser.add_argument("--device", help="cpu or cuda[:N] (default: cpu)")


def import_torch() -> None:
    """Imports the `models` extra or says how to install it, and gives torch our thread count."""
    for package in ("torch", "transformers"):
        if importlib.util.find_spec(package) is None:
            raise ValueError(f"this needs the package {package}: pip install 'slantile[models]'")
    import torch
    import transformers

    torch.set_num_threads(st.info()["threads"])
    transformers.logging.set_verbosity_error()


def progress_bars() -> progress.Progress:
    """Progress bars on standard error. They show only on a terminal; printed lines always show."""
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
