"""Quantises a model into a checkpoint, one decoder block at a time."""

import dataclasses
import errno
import hashlib
import math
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

import slantile as st
from slantile import _folders
from slantile._checkpoint import CheckpointReader
from slantile._model_settings import SCHEMES, Settings
from slantile._quant import Quantized
from slantile._text import read_text
from slantile.models import architecture, checkpoint, learning, loading, storage, transform
from slantile.models import text as texts
from slantile.models.architecture import SITES
from slantile.models.block import Block, Site
from slantile.models.hidden_states import HiddenStates
from slantile.models.layers import QuantizedLayer
from slantile.models.learning import Recipe
from slantile.models.reader import Group, Reader
from slantile.models.workspace import Workspace, check_destination

_EMBEDDING = "model.embed_tokens.weight"


class Progress(NamedTuple):
    """`phase` is "sampling" (in tokens), "resuming" or "quantising" (in blocks, with fractions).

    `error` comes with each finished block. It is the mean relative error of the block's output.
    """

    phase: str
    done: float
    total: int
    error: float | None = None


def _split(stacked: QuantizedLayer, names: Sequence[str], widths: Sequence[int]) -> Group:
    whole, group, start = stacked.weight, {}, 0
    for name, width in zip(names, widths, strict=True):
        rows = slice(start, start + width)
        codes, scales = whole.codes[rows].clone(), whole.scales[rows].clone()
        weight = Quantized(codes, scales, whole.format, (width, whole.shape[1]))
        bias = None if stacked.bias is None else stacked.bias[rows].clone()
        group[name] = dataclasses.replace(stacked, weight=weight, bias=bias)
        start += width
    return group


def _stacked(group: Group, device: torch.device) -> Site:
    layers = [layer.module(torch.float32).to(device) for layer in group.values()]
    return lambda rows: torch.cat([layer(rows) for layer in layers], 1)


class _Run:
    """One call of `quantize`. Creating it checks the whole model, before anything is written."""

    def __init__(
        self,
        folder: Path,
        settings: Settings,
        device: torch.device,
        report: Callable[[Progress], None],
    ) -> None:
        self.folder, self.settings, self.device, self.report = folder, settings, device, report
        if _folders.is_quantized(folder):
            raise ValueError(f"{folder} is quantised already; expected the original model")
        self.source = loading.open_reader(folder)
        self.model = architecture.skeleton(folder)
        if (kind := self.source.description.model_type) not in architecture.MODEL_TYPES:
            raise ValueError(f"{folder}: calibration of the architecture {kind!r} is not supported")
        self.sizes = architecture.factor_sizes(self.model)
        self.support_files = _folders.support_files(folder)
        self.tokenizer = storage.load_tokenizer(folder)
        self.blocks: int = self.model.config.num_hidden_layers
        self.length = texts.longest_sequence(self.model.config, settings.length)
        # Within its window, sliding attention is plain causal attention.
        self.length = min(
            self.length, getattr(self.model.config, "sliding_window", 0) or self.length
        )

        shapes = {n: p.shape for n, p in self.model.named_parameters(remove_duplicate=False)}
        if loading.head_is_tied(self.model, self.source):
            del shapes["lm_head.weight"]
        sizes = {name: self._checked_bytes(name, shape) for name, shape in shapes.items()}
        self.source.tensors.expect_all_read()
        self.outer = {n: shape for n, shape in shapes.items() if not n.startswith("model.layers.")}
        self.least_bytes = sum(
            sizes[name] if name in self.outer else shape.numel() // 2
            for name, shape in shapes.items()
        )

    def _checked_bytes(self, name: str, shape: torch.Size) -> int:
        """Reads a tensor now, so that a bad one is not found after hours of work."""
        tensor = self.source.parameter(name, shape)
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise ValueError(f"{self.folder}: {name} holds NaN or Inf")
        return tensor.nbytes

    def generator(self, purpose: int) -> torch.Generator:
        """Each block has a generator of its own, so that a resumed run draws the same numbers."""
        digest = hashlib.sha256(f"{self.settings.seed} {purpose}".encode()).digest()
        return torch.Generator().manual_seed(int.from_bytes(digest[:4], "little"))

    def check_space(self, space: Workspace) -> None:
        needed = self.least_bytes - sum(file.stat().st_size for file in space.draft.iterdir())
        if (free := shutil.disk_usage(space.folder).free) < needed:
            reason = (
                f"{os.strerror(errno.ENOSPC)}: {needed} more bytes are needed, and {free} are free"
            )
            raise OSError(errno.ENOSPC, reason, str(space.folder))

    def write_outer(self, space: Workspace) -> dict[str, Any]:
        """Writes everything outside the blocks, and returns its part of the manifest."""
        for name in self.support_files:
            (space.draft / name).parent.mkdir(exist_ok=True)
            checkpoint.write_bytes(space.draft / name, (self.folder / name).read_bytes())
        tensors = {name: self.source.parameter(name, shape) for name, shape in self.outer.items()}
        return checkpoint.write_groups(space.draft / "outer.safetensors", [], tensors)

    def sampled_tokens(self, space: Workspace) -> Tensor:
        path, count = space.tokens_path, self.settings.samples
        if not path.exists():
            done = 0

            def on_tokens(tokens: int) -> None:
                nonlocal done
                done += tokens
                self.report(Progress("sampling", done, count * self.length))

            whole = loading.load(self.folder, device=self.device)
            tokens = texts.sample(
                whole, self.tokenizer, count, self.length, self.generator(-1), on_tokens
            )
            checkpoint.write_tensors(path, {"tokens": tokens})
        stored = storage.Tensors(space.folder, [path])
        return stored.get("tokens", [count, self.length], [torch.int64]).clone()

    def recipes(
        self, block: Block, index: int, inputs: Tensor, outputs: Tensor, on_step: Callable[[], None]
    ) -> list[Recipe]:
        generator, scheme = self.generator(index), SCHEMES[self.settings.scheme]
        if self.settings.transform == "learned":
            steps = self.settings.steps
            return learning.learn(
                block, inputs, outputs, self.sizes, scheme, steps, generator, on_step
            )
        if self.settings.transform == "none":
            return [Recipe(transform.identity(m, n, inputs), 1.0, 1.0) for m, n in self.sizes]
        rotations = (transform.random_rotation(m, n, inputs, generator) for m, n in self.sizes)
        return [learning.untrained(rotation, scheme) for rotation in rotations]

    def quantize_block(
        self, block: Block, index: int, hidden: HiddenStates, path: Path
    ) -> dict[str, Any]:
        steps = self.settings.steps if self.settings.transform == "learned" else 0
        # A site takes about as long to round as this many steps of learning.
        site_cost, done = 1 + len(hidden.exact) / 3000, 0.0

        def advance(cost: float = 1.0) -> None:
            nonlocal done
            done += cost / (steps + (len(SITES) + 1) * site_cost)
            self.report(Progress("quantising", index + done, self.blocks))

        advance(0.0)
        states = hidden.exact_states(block)
        recipes = self.recipes(block, index, hidden.exact, states[-1], advance)
        scheme, compensate = SCHEMES[self.settings.scheme], self.settings.rounding == "gptq"
        sites = hidden.quantize(
            block, states, recipes, scheme, compensate, lambda: advance(site_cost)
        )
        if not math.isfinite(error := hidden.error()):
            raise ValueError(f"block {index} of {self.folder} gives NaN or Inf")
        groups = [
            _split(site, [block.prefix + name for name in names], layers.widths)
            for site, names, layers in zip(sites, SITES, block.sites, strict=True)
        ]
        vectors = {block.prefix + name: vector for name, vector in block.vectors.items()}
        return checkpoint.write_groups(path, groups, vectors) | {"error": error}

    def replay_block(self, block: Block, hidden: HiddenStates, stored: Reader) -> None:
        sites = [_stacked(cast(Group, group), self.device) for group in stored.groups()]
        vectors = {
            name: stored.parameter(block.prefix + name, vector.shape).to(self.device)
            for name, vector in block.vectors.items()
        }
        hidden.replay(block, vectors, sites)

    def quantize_blocks(self, space: Workspace, tokens: Tensor) -> list[dict[str, Any]]:
        rows = self.source.parameter(_EMBEDDING, self.outer[_EMBEDDING])[tokens.flatten()]
        hidden = HiddenStates(rows.to(self.device, torch.float32), tokens.shape[1])
        names = [f"block-{index:03}" for index in range(self.blocks)]
        notes = []
        for name in names:
            if (note := space.recall(name)) is None:
                break
            notes.append(note)
        finished = len(notes)
        for index, name in enumerate(names):
            block = Block(self.model, self.source, index, tokens.shape[1], hidden.exact)
            if index < finished:
                stored = Reader(CheckpointReader(space.draft, notes[index], space.note_path(name)))
                self.replay_block(block, hidden, stored)
                self.report(Progress("resuming", index + 1, finished))
            else:
                path = space.draft / f"{name}.safetensors"
                notes.append(self.quantize_block(block, index, hidden, path))
                checkpoint.write_json(space.note_path(name), notes[-1])
                self.report(Progress("quantising", index + 1, self.blocks, notes[-1]["error"]))
            del block
        return notes


def _origin(model: str | os.PathLike[str], folder: Path, output: Path) -> dict[str, str]:
    """The fields of the manifest by which `slantile eval` finds the original."""
    if Path(model).is_dir():
        # A relative path still holds when both folders move, and says less about their owner.
        return {"original": f"./{os.path.relpath(folder.resolve(), output)}"}
    return {"original": str(model), "revision": folder.name}


@torch.inference_mode(False)
@torch.no_grad()
def quantize(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    settings: Settings | None = None,
    *,
    text: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    force: bool = False,
    report: Callable[[Progress], None] = lambda _: None,
) -> dict[str, Any]:
    """Quantises a model into the new folder `output`, and returns the manifest's `about`.

    It calibrates on the file `text`, or else on what the model itself writes. After an
    interruption, the same call resumes. `force` lets it replace an earlier checkpoint.
    """
    settings, target = settings or Settings(), loading.choose_device(device)
    check_destination(Path(output), force)
    if text is not None:
        content = read_text(Path(text))
    run = _Run(_folders.locate(model), settings, target, report)
    job: dict[str, Any] = dataclasses.asdict(settings) | {"slantile": st.__version__, "text": None}
    if text is not None:
        tokens = texts.sequences(content, Path(text), run.tokenizer, settings.samples, run.length)
        job["text"] = hashlib.sha256(tokens.numpy().tobytes()).hexdigest()
        texts.check_vocabulary(tokens, run.model.config)
    job["model"] = _folders.model_digest(run.source.tensors)

    space = Workspace(Path(output))
    with space.held_for(job):
        run.check_space(space)
        outer = run.write_outer(space)
        if text is None:
            tokens = run.sampled_tokens(space)
        notes = run.quantize_blocks(space, tokens)
        about = job | _origin(model, run.folder, space.output)
        about |= {"tokens": tokens.numel(), "errors": [note["error"] for note in notes]}
        checkpoint.write_manifest(space.draft, [outer, *notes], about, run.support_files)
        space.publish(force)
    return about
