"""Finds a model's folder, here or on the Hugging Face hub, and opens it. It needs no torch."""

import contextlib
import errno
import glob
import hashlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from slantile._architectures import read_fields, read_model
from slantile._ascend import DESCRIPTION, AscendReader
from slantile._checkpoint import (
    EVERY_FILE,
    MANIFEST,
    OUTER,
    SCALES,
    CheckpointReader,
    field,
    read_manifest,
)
from slantile._files import file_in, read_json_object, sha256
from slantile._reader import Reader
from slantile._tensors import TensorFiles

CONFIG = "config.json"
# What a folder needs besides its tensors. None of these holds Python code.
SUPPORT_FILES = (
    CONFIG,
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.jinja",
)
_SUPPORT_PATTERNS = (
    *SUPPORT_FILES,
    "additional_chat_templates/*.jinja",
    "chat_template.json",
    "tokenizer.*.json",
    "tokenizer.model.*",
    "tekken.json",
    "tiktoken.model",
)
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_USE_THE_ORIGINAL = "use the 16-bit model that it was made from, which `slantile quantize` takes"
_NOT_READ = f"GGUF files and pickled .bin files are not read, so {_USE_THE_ORIGINAL}"
# The files by which other tools' folders are known.
_FOREIGN = {
    "quantize_config.json": f"is in AutoGPTQ's format; {_USE_THE_ORIGINAL}",
    "quant_config.json": f"is in AutoAWQ's format; {_USE_THE_ORIGINAL}",
    "quantization_config.json": (
        f"is in the format of FlatQuant's authors, or of another library; {_USE_THE_ORIGINAL}"
    ),
    "adapter_config.json": "holds a PEFT adapter; merge it into its model with merge_and_unload()",
}


def support_files(folder: Path) -> list[str]:
    """The model's configs, tokenizer and chat templates, as paths within `folder`."""
    found = (path for pattern in _SUPPORT_PATTERNS for path in folder.glob(pattern))
    return sorted(path.relative_to(folder).as_posix() for path in found if path.is_file())


def shards(index: Path) -> dict[str, Path]:
    """The file of each tensor that a sharded checkpoint's index lists."""
    names = read_json_object(index).get("weight_map")
    if not isinstance(names, dict):
        raise ValueError(f"{index} has no weight_map; expected a sharded checkpoint's index")
    return {tensor: file_in(index.parent, name, index) for tensor, name in names.items()}


def tensor_files(folder: Path) -> list[Path]:
    """Where transformers would look for an unquantised model's weights."""
    if named := read_fields(folder / CONFIG).get("transformers_weights"):
        path = file_in(folder, named, folder / CONFIG)
    else:
        is_sharded = (folder / _INDEX).exists() and not (folder / _WHOLE).exists()
        path = folder / (_INDEX if is_sharded else _WHOLE)
    is_index = path.suffix == ".json" and path.exists()
    return sorted(set(shards(path).values())) if is_index else [path]


def is_quantized(folder: Path) -> bool:
    return (folder / MANIFEST).exists() or (folder / DESCRIPTION).exists()


def _check_kind(folder: Path) -> None:
    """Refuses what cannot be read, from the small files alone."""
    if (folder / OUTER).exists() and not (folder / MANIFEST).exists():
        raise ValueError(f"{folder} has no {MANIFEST}: it is unfinished, or cut short")
    if is_quantized(folder):
        return
    if (folder / CONFIG).exists() and (
        how := read_fields(folder / CONFIG).get("quantization_config")
    ):
        method = how.get("quant_method") if isinstance(how, dict) else None
        raise ValueError(
            f"{folder} is quantised by another library (quant_method is {method!r:.40}); "
            f"{_USE_THE_ORIGINAL}"
        )
    for name, problem in _FOREIGN.items():
        if (folder / name).exists():
            raise ValueError(f"{folder} has {name}, so it {problem}")
    if not (folder / CONFIG).exists():
        raise ValueError(f"{folder} has no {CONFIG}; {_NOT_READ}")


def open_reader(folder: Path, checked: slice = EVERY_FILE) -> Reader:
    """`checked` picks the files of a checkpoint whose checksums this process verifies."""
    _check_kind(folder)
    reader: Reader
    if (folder / MANIFEST).exists():
        reader = CheckpointReader(folder, read_manifest(folder), folder / MANIFEST, checked)
    elif (folder / DESCRIPTION).exists():
        reader = AscendReader(folder)
    elif (files := tensor_files(folder)) == [folder / _WHOLE] and not files[0].exists():
        raise ValueError(f"{folder} has neither {_WHOLE} nor {_INDEX}; {_NOT_READ}")
    else:
        reader = Reader(TensorFiles(folder, files))
    if (blocks := len(reader.description.blocks)) != (stored := reader.tensors.blocks()):
        raise ValueError(
            f"{folder / CONFIG} has num_hidden_layers {blocks}; the tensors are of {stored} blocks"
        )
    return reader


def model_digest(tensors: TensorFiles) -> str:
    """The SHA-256 by which a checkpoint knows its original: of the config and the weights."""
    files = [tensors.folder / CONFIG, *sorted(set(tensors.files.values()))]
    return hashlib.sha256("".join(map(sha256, files)).encode()).hexdigest()


@contextlib.contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except Exception as error:  # The hub's HTTP and storage clients have exceptions of their own.
        if getattr(error, "errno", None) == errno.ENOSPC:
            raise
        is_local = isinstance(error, errors.LocalEntryNotFoundError)
        if isinstance(error, errors.EntryNotFoundError) and not is_local:
            raise ValueError(f"{name} has no {CONFIG} on the hub; {_NOT_READ}") from None
        reason = " ".join(str(error).split()) or repr(error)
        raise OSError(
            f"{name} does not exist here, and could not be had from the hub: {reason}"
        ) from None


def _missing_weights(folder: Path) -> list[str]:
    """Patterns for the files of tensors that the small files name, and that are not here yet."""
    if (folder / MANIFEST).exists():
        names = field(folder / MANIFEST, read_manifest(folder), "files", dict)
        files = [file_in(folder, name, folder / MANIFEST) for name in names]
    elif (folder / DESCRIPTION).exists():
        return ["*.safetensors"]
    else:
        files = tensor_files(folder)
    return [glob.escape(str(file.relative_to(folder))) for file in files if not file.exists()]


def complete_snapshot(name: str, folder: Path) -> Path:
    """Fetches the rest of a model whose config.json is in `folder`, in the hub's cache.

    The small files come first, so that no weights are fetched for a model that is refused.
    """
    import huggingface_hub

    def fetch(patterns: list[str], offline: bool = False) -> None:
        huggingface_hub.snapshot_download(
            name,
            revision=folder.name,
            cache_dir=folder.parents[2],
            allow_patterns=patterns,
            local_files_only=offline,
        )

    read_model(folder)
    offline = False
    with _hub_errors(name), huggingface_hub.utils.disable_progress_bars():
        try:
            fetch([*_SUPPORT_PATTERNS, *_FOREIGN, MANIFEST, SCALES, DESCRIPTION, "*.index.json"])
        except huggingface_hub.errors.LocalEntryNotFoundError:
            # If transformers filled the cache, it left out the small files that it did not need.
            offline = True
    _check_kind(folder)
    if patterns := _missing_weights(folder):
        with _hub_errors(name):
            fetch(patterns, offline)
    return folder


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder of a model that is given as one, or as OWNER/NAME on the Hugging Face hub.

    A model from the hub is fetched at `revision`, and its folder is named after the commit.
    """
    path = Path(model)
    if path.is_dir():
        return path
    if path.exists():
        advice = f"; {_NOT_READ}" if path.suffix.lower() in (".gguf", ".bin") else ""
        raise ValueError(f"{path} is a file, and not a model's folder{advice}")
    if not (isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII)):
        raise ValueError(
            f"{path} does not exist; expected a model's folder, or OWNER/NAME on the hub"
        )
    import huggingface_hub

    with _hub_errors(model):
        config = huggingface_hub.hf_hub_download(model, CONFIG, revision=revision)
    return complete_snapshot(model, Path(config).parent)
