"""slantile's checkpoint format, which docs/checkpoints.md describes."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from slantile._files import read_json_object, replacing
from slantile._quant import Quantized
from slantile.models import architecture, rounding, storage
from slantile.models.layers import QuantizedLayer
from slantile.models.reader import Group, Reader

MANIFEST = "slantile.json"
FORMAT = "slantile-model"
VERSION = 1


def write_bytes(path: Path, data: bytes) -> None:
    with replacing(path) as draft:
        try:
            draft.write_bytes(data)
        except OSError as error:
            raise OSError(error.errno, error.strerror, str(path)) from None


def write_json(path: Path, value: object) -> None:
    write_bytes(path, json.dumps(value, indent=1, allow_nan=False).encode() + b"\n")


def write_tensors(path: Path, tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Returns the file's entry for the manifest."""
    with replacing(path) as draft:
        try:
            safetensors.torch.save_file(
                {k: v.cpu().contiguous() for k, v in tensors.items()}, draft
            )
        except safetensors.SafetensorError as error:
            raise OSError(f"{path} could not be written: {error}") from None
    return {path.name: {"bytes": path.stat().st_size, "sha256": storage.sha256(path)}}


def write_groups(
    path: Path, groups: Sequence[Group], others: Mapping[str, Tensor]
) -> dict[str, Any]:
    """Writes one file of tensors, and returns its part of the manifest."""
    tensors, entries = dict(others), []
    for group in groups:
        first_name, first = next(iter(group.items()))
        tensors[f"{first_name}.p1"] = first.p1.bfloat16()
        tensors[f"{first_name}.p2"] = first.p2.bfloat16()
        for name, layer in group.items():
            tensors[f"{name}.codes"] = layer.weight.codes
            tensors[f"{name}.scales"] = layer.weight.scales
            if layer.bias is not None:
                tensors[f"{name}.bias"] = layer.bias
        entries.append(
            {
                "layers": list(group),
                "activations": first.format,
                "clip_ratio": first.clip_ratio,
                "dst_max": first.dst_max,
            }
        )
    return {"files": write_tensors(path, tensors), "groups": entries}


def write_manifest(
    folder: Path, parts: Sequence[Mapping[str, Any]], about: object, copies: Sequence[str] = ()
) -> None:
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "about": about,
        "copies": copies,
        "files": {name: entry for part in parts for name, entry in part["files"].items()},
        "groups": [group for part in parts for group in part["groups"]],
    }
    write_json(folder / MANIFEST, manifest)


def field(path: Path, holder: object, key: str, *kinds: type) -> Any:
    value = holder.get(key) if isinstance(holder, dict) else None
    if type(value) not in kinds:
        raise ValueError(f"{path}: {key} is {value!r:.80}; expected a {kinds[0].__name__}")
    return value


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    manifest = read_json_object(path)
    if manifest.get("format") != FORMAT:
        raise ValueError(f"{path} has the format {manifest.get('format')!r}; expected {FORMAT!r}")
    if (version := field(path, manifest, "version", int)) != VERSION:
        advice = ": upgrade slantile" if version > VERSION else ""
        raise ValueError(f"{path} is of version {version}, and this reads {VERSION}{advice}")
    return manifest


def _verified(path: Path, entry: object, listed_by: Path) -> Path:
    size, expected = path.stat().st_size, field(listed_by, entry, "bytes", int)
    if size < expected:
        raise ValueError(f"{path} is cut short: it has {size} of {expected} bytes")
    if size != expected or storage.sha256(path) != field(listed_by, entry, "sha256", str):
        raise ValueError(
            f"{path} is damaged or from another run: its checksum is not {listed_by}'s"
        )
    return path


def _share_an_input(names: Sequence[object]) -> bool:
    return any(
        len(set(names)) == len(names)
        and set(names) <= {f"{str(names[0]).rsplit('.', 2)[0]}.{layer}" for layer in site}
        for site in architecture.SITES
    )


class CheckpointReader(Reader):
    """Reads the files and groups that `listing` names: a manifest, or one part of it."""

    def __init__(self, folder: Path, listing: Mapping[str, Any], listed_by: Path) -> None:
        self._path = listed_by
        self._groups = field(listed_by, listing, "groups", list)
        super().__init__(
            folder,
            (
                _verified(storage.file_in(folder, name, listed_by), entry, listed_by)
                for name, entry in field(listed_by, listing, "files", dict).items()
            ),
        )

    def _weight(self, name: str, layer: torch.nn.Linear, activations: str) -> Quantized:
        if activations == "mxfp4":
            return self.mxfp4_weight(f"{name}.codes", f"{name}.scales", layer)
        rows, cols = layer.out_features, layer.in_features
        codes = self.tensors.get(f"{name}.codes", [rows, -(-cols // 2)], [torch.uint8])
        scales = self.tensors.get(f"{name}.scales", [rows], [torch.float32])
        return Quantized(codes, scales, "int4", (rows, cols))

    def groups(self, model: Any) -> Iterator[Group]:
        for entry in self._groups:
            names = field(self._path, entry, "layers", list)
            if not (names and all(type(name) is str for name in names) and _share_an_input(names)):
                raise ValueError(f"{self._path}: the layers {names!r:.200} do not share an input")
            format = field(self._path, entry, "activations", str)
            if format not in rounding.RANGES:
                raise ValueError(f"{self._path}: activations is {format!r}, which is unknown")
            options = [
                field(self._path, entry, key, float, int) for key in ("clip_ratio", "dst_max")
            ]
            layers = {name: self.linear(model, name) for name in names}
            p1, p2 = self.factors(f"{names[0]}.p1", f"{names[0]}.p2", layers[names[0]])
            yield {
                name: QuantizedLayer(
                    self._weight(name, layer, format),
                    self.bias(name, layer),
                    p1,
                    p2,
                    format,
                    *options,
                )
                for name, layer in layers.items()
            }
