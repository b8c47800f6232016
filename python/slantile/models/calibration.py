"""Quantises a model into a checkpoint, one decoder block at a time."""

import dataclasses
import errno
import hashlib
import math
import os
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import slantile as st
from slantile import _folders
from slantile._architectures import EMBEDDING, FINAL_NORM, HEAD, Site, read_fields
from slantile._model_settings import SCHEMES, Settings
from slantile._text import read_spread
from slantile.llm.weights import context_of
from slantile.models import (
    architecture,
    checkpoint,
    loading,
    planning,
    sensitivity,
    storage,
    transform,
)
from slantile.models import text as texts
from slantile.models.block import Block
from slantile.models.hidden_states import HiddenStates
from slantile.models.layers import QuantizedExperts, QuantizedLayer
from slantile.models.planning import SitePlan
from slantile.models.reader import ExpertGroup, Group
from slantile.models.tables import Tables, look_up
from slantile.models.widening import WidenedReader
from slantile.models.workspace import Workspace, check_destination

# Sensitivity is measured, and the error of each block reported, on about this many tokens.
_MEASURED_TOKENS, _REPORTED_TOKENS = 4096, 512
# Eight-bit weights need only the sizes of the channels, which this many random sequences show.
_RANDOM_SEQUENCES, _RANDOM_LENGTH = 4, 64
# Planning a block, on the way back, takes about this share of the time of measuring it.
_BACKWARD_SHARE = 0.85


class Progress(NamedTuple):
    """`phase` is "sampling" (in tokens), "measuring", "resuming" or "quantising" (in blocks).

    `error` comes with each finished block. It is the mean relative error of the block's output.
    """

    phase: str
    done: float
    total: int
    error: float | None = None


def _group(site: Site, experts: Sequence[Sequence[QuantizedLayer]]) -> Group | ExpertGroup:
    first = experts[0][0]
    if not site.layers[0].experts:
        return {layer.name: found for layer, found in zip(site.layers, experts[0], strict=True)}
    weights = tuple(layer.weight for (layer,) in experts)
    shared = (first.p1, first.p2, first.format, first.clip_ratio, first.dst_max)
    return {site.layers[0].name: QuantizedExperts(weights, *shared)}


def _first_sequences(tokens: Tensor, count: int) -> Tensor:
    """About `count` tokens in whole sequences, as one row."""
    return tokens[: max(1, count // tokens.shape[1])].flatten()


def _read_tensors(path: Path) -> dict[str, Tensor]:
    stored = storage.Tensors(path.parent, [path])
    return {name: stored.get(name, None, None).clone() for name in stored.files}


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
        self.source = WidenedReader(folder)
        self.model = architecture.skeleton(folder)
        self.description = described = self.source.description
        self.support_files = _folders.support_files(folder)
        self.tokenizer = storage.load_tokenizer(folder)
        self.blocks = len(described.blocks)
        self.sizes = [transform.factor_sizes(described, block) for block in described.blocks]
        # Within its window, sliding attention is plain causal attention.
        windows = [block.window for block in described.blocks if block.window]
        self.length = min([settings.length, context_of(described), *windows])

        shapes = described.parameters()
        self.is_tied = loading.head_is_tied(self.model, self.source)
        if self.is_tied:
            del shapes[f"{HEAD}.weight"]
        for name, shape in shapes.items():
            self._check_finite(name, shape)
        self.source.tensors.expect_all_read()
        self.least_bytes = sum(map(math.prod, shapes.values())) // 2

    def _check_finite(self, name: str, shape: Sequence[int]) -> None:
        """Reads a tensor now, so that a bad one is not found after hours of work."""
        tensor = self.source.parameter(name, shape)
        if not all(extreme.isfinite() for extreme in tensor.aminmax()):
            raise ValueError(f"{self.folder}: {name} holds NaN or Inf")

    def generator(self, purpose: int | str) -> torch.Generator:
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

    def copy_support_files(self, space: Workspace) -> None:
        for name in self.support_files:
            (space.draft / name).parent.mkdir(exist_ok=True)
            checkpoint.write_bytes(space.draft / name, (self.folder / name).read_bytes())
        if self.source.changes:
            path = space.draft / _folders.CONFIG
            checkpoint.write_json(path, read_fields(path) | self.source.changes)

    def channel_scales(self, space: Workspace) -> dict[str, Tensor]:
        plans = storage.Tensors(space.folder, [space.plans_path])
        return {
            site.layers[0].name: plans.get(f"{index}.{place}.scale", [site.inputs])
            for index, block in enumerate(self.description.blocks)
            for place, site in enumerate(block.sites)
            if not site.layers[0].experts
        }

    def random_tokens(self) -> Tensor:
        count = min(self.settings.samples, _RANDOM_SEQUENCES)
        tokens = texts.random(
            self.tokenizer, self.model.config, count, _RANDOM_LENGTH, self.generator(-1)
        )
        return tokens[:, : self.length]

    def sampled_tokens(self, space: Workspace) -> Tensor:
        path, count = space.tokens_path, self.settings.samples
        if not path.exists():
            done = 0

            def on_tokens(tokens: int) -> None:
                nonlocal done
                done += tokens
                self.report(Progress("sampling", done, count * self.length))

            starts = texts.random(self.tokenizer, self.model.config, count, 1, self.generator(-1))
            tokens = texts.sample(self.folder, starts, self.length, self.generator(-2), on_tokens)
            checkpoint.write_tensors(path, {"tokens": tokens})
        stored = storage.Tensors(space.folder, [path])
        return stored.get("tokens", [count, self.length], [torch.int64]).clone()

    def read_block(self, index: int, length: int) -> Block:
        return Block(self.model, self.source, index, length, torch.empty(0, device=self.device))

    def embedded(self, ids: Tensor) -> Tensor:
        shape = (self.description.vocabulary, self.description.hidden)
        rows = self.source.parameter(f"{EMBEDDING}.weight", shape, copy=False)[ids]
        return rows.to(self.device, torch.float32) * self.description.embedding_multiplier

    def plan_blocks(self, space: Workspace, tokens: Tensor, tables: Tables) -> dict[str, Tensor]:
        """Measures the whole model, and returns each field of each site's plan by name."""
        plans: dict[str, Tensor] = {}
        done = 0.0

        def advance(share: float = 1 - _BACKWARD_SHARE) -> None:
            nonlocal done
            done = min(done + share, self.blocks)
            self.report(Progress("measuring", done, self.blocks))

        def gradient(rows: Tensor) -> Tensor:
            if not rows.isfinite().all():
                raise ValueError(f"{self.folder} gives NaN or Inf")
            return tables.gradient(rows)

        advance(0.0)
        for index, block, measures in sensitivity.forward_and_back(
            self.embedded(_first_sequences(tokens, _MEASURED_TOKENS)),
            lambda index: self.read_block(index, tokens.shape[1]),
            self.blocks,
            gradient,
            space.folder,
            advance,
        ):
            generator = self.generator(index)
            for site, sizes in enumerate(self.sizes[index]):
                plan = planning.plan_site(
                    block, site, measures[site], sizes, self.settings, generator
                )
                plans |= {f"{index}.{site}.{k}": v for k, v in plan._asdict().items()}
            del block, measures
            advance(_BACKWARD_SHARE)
        return plans

    def prepare(self, space: Workspace, tokens: Tensor) -> None:
        """Writes the plans, the two tables, and the hidden states that enter the first block."""
        tables = Tables(self.source, self.is_tied, self.generator("tables"))
        checkpoint.write_tensors(space.plans_path, self.plan_blocks(space, tokens, tables))
        head, table, norm = tables.quantize(self.sizes[0][0], self.settings)
        note = checkpoint.write_groups(
            space.tensors_path(0), [{HEAD: head}], {f"{FINAL_NORM}.weight": norm}, table
        )
        exact = self.embedded(_first_sequences(tokens, _REPORTED_TOKENS))
        quantised = look_up(table, tokens.flatten()) * self.description.embedding_multiplier
        space.finish_step(0, note, {"exact": exact, "quantised": quantised})

    def formats(self, plans: Sequence[Sequence[SitePlan]]) -> dict[str, str]:
        costs = {
            layer.name: cost
            for block, sites in zip(self.description.blocks, plans, strict=True)
            for site, plan in zip(block.sites, sites, strict=True)
            for layer, cost in zip(site.layers, plan.costs.tolist(), strict=True)
        }
        if (scheme := SCHEMES[self.settings.scheme]).mixes:
            return planning.choose_formats(self.description, costs, self.settings.bits)
        return dict.fromkeys(costs, scheme.weights)

    def quantize_block(
        self,
        block: Block,
        index: int,
        hidden: HiddenStates,
        plans: Sequence[SitePlan],
        formats: dict[str, str],
        path: Path,
    ) -> dict[str, Any]:
        done = 0.0

        def advance(share: float) -> None:
            nonlocal done
            done += share
            self.report(Progress("quantising", index + 0.9 * done, self.blocks))

        advance(0.0)
        rounded = hidden.quantize(block, plans, formats, self.settings, advance)
        if not math.isfinite(error := hidden.error()):
            raise ValueError(f"block {index} of {self.folder} gives NaN or Inf")
        groups = list(map(_group, block.layout.sites, rounded))
        return checkpoint.write_groups(path, groups, block.floats) | {"error": error}

    def quantize_all(self, space: Workspace, tokens: Tensor) -> list[dict[str, Any]]:
        """Does the steps that are left, and returns the notes of all."""
        if not (notes := space.finished_steps()):
            self.prepare(space, tokens)
            notes = space.finished_steps()
        elif finished := len(notes) - 1:
            self.report(Progress("resuming", finished, finished))
        stored = {k: v.to(self.device) for k, v in _read_tensors(space.plans_path).items()}
        plans = [
            [
                SitePlan(*(stored[f"{index}.{site}.{field}"] for field in SitePlan._fields))
                for site in range(len(block.sites))
            ]
            for index, block in enumerate(self.description.blocks)
        ]
        formats, length = self.formats(plans), tokens.shape[1]
        states = _read_tensors(space.states_path(len(notes) - 1))
        hidden = HiddenStates(
            states.pop("exact").to(self.device), states.pop("quantised").to(self.device), length
        )
        for index in range(len(notes) - 1, self.blocks):
            path = space.tensors_path(index + 1)
            note = self.quantize_block(
                self.read_block(index, length), index, hidden, plans[index], formats, path
            )
            space.finish_step(
                index + 1, note, {"exact": hidden.exact, "quantised": hidden.quantised}
            )
            notes.append(note)
            self.report(Progress("quantising", index + 1, self.blocks, note["error"]))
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

    It calibrates on the file `text`, or else on what the model itself writes (w8a8 needs neither).
    After an interruption, the same call resumes. `force` lets it replace an earlier checkpoint.
    """
    settings, target = settings or Settings(), loading.choose_device(device)
    check_destination(Path(output), force)
    if text is not None:
        content = read_spread(Path(text), settings.samples, settings.length)
    run = _Run(_folders.locate(model), settings, target, report)
    job: dict[str, Any] = dataclasses.asdict(settings) | {"slantile": st.__version__, "text": None}
    if text is not None:
        tokens = texts.sequences(content, Path(text), run.tokenizer, settings.samples, run.length)
        job["text"] = hashlib.sha256(tokens.numpy().tobytes()).hexdigest()
        texts.check_vocabulary(tokens, run.model.config)
    job["model"] = _folders.model_digest(run.source.tensors)

    space = Workspace(Path(output))
    with space.held_for(job), torch.autocast(target.type, enabled=False):
        run.check_space(space)
        run.copy_support_files(space)
        if text is None:
            is_wide = SCHEMES[settings.scheme].weights == "int8"
            tokens = run.random_tokens() if is_wide else run.sampled_tokens(space)
        notes = run.quantize_all(space, tokens)
        about = job | _origin(model, run.folder, space.output)
        about |= {"tokens": tokens.numel(), "errors": [note["error"] for note in notes[1:]]}
        checkpoint.write_manifest(
            space.draft, notes, about, run.support_files, run.channel_scales(space)
        )
        space.publish(force)
    return about
