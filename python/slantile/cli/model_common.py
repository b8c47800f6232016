"""What the commands that take a model share. Each imports only what it uses, to start quickly."""

import argparse
import importlib.util
import os
from typing import TYPE_CHECKING

import slantile as st

if TYPE_CHECKING:
    from rich.progress import Progress

    from slantile.llm.leading import Leader
    from slantile.llm.session import TextModel

# These are set on rank 0 under mpirun or torchrun.
leader: "Leader | None" = None
hosts = 1


def add_model(parser: argparse.ArgumentParser, help: str) -> None:
    parser.add_argument(
        "model", metavar="MODEL", help=f"{help}: a folder, or OWNER/NAME on the hub"
    )


def add_model_options(parser: argparse.ArgumentParser, help: str) -> None:
    add_model(parser, help)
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


def load(
    model: str | os.PathLike[str], device: str | None, dtype: str | None, simulate: bool = False
) -> "TextModel":
    """The model on the decoder, or on PyTorch for a GPU or for simulated rounding."""
    if device in (None, "cpu") and not simulate:
        from slantile import llm

        return leader.load(model, dtype) if leader else llm.load(model, dtype=dtype)
    if leader:
        raise ValueError("--device and --simulate run in one process; start without a launcher")
    import_torch()
    import torch

    from slantile import _folders, models
    from slantile.models.stepping import SteppedModel

    folder, chosen = _folders.locate(model), getattr(torch, dtype) if dtype else None
    return SteppedModel(models.load(folder, device=device, dtype=chosen, simulate=simulate), folder)


def progress_bars() -> "Progress":
    """Progress bars on standard error. They show only on a terminal; printed lines always show."""
    from rich import progress
    from rich.console import Console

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
