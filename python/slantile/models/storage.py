"""Finding a model's folder, and reading its tensors one at a time."""

import errno
import hashlib
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from torch import Tensor

from slantile._architectures import read_fields
from slantile._files import first_bytes, open_safetensors, read_json_object

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# What a folder needs besides its tensors. None of these holds Python code.
SUPPORT_FILES = (
    "config.json",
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
_TENSOR_FILES = (
    "model*.safetensors*",
    "quant_model_*",
    "block-*",
    "outer.safetensors",
    "slantile.json",
)


def support_files(folder: Path) -> list[str]:
    """The model's configs, tokenizer and chat templates, as paths within `folder`."""
    found = (path for pattern in _SUPPORT_PATTERNS for path in folder.glob(pattern))
    return sorted(path.relative_to(folder).as_posix() for path in found if path.is_file())


def _download(name: str, revision: str | None) -> Path:
    try:
        # The config comes first, so that no weights are fetched for a model that is refused.
        config = huggingface_hub.hf_hub_download(name, "config.json", revision=revision)
        read_fields(Path(config))
        patterns = [*_SUPPORT_PATTERNS, *_TENSOR_FILES]
        return Path(
            huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns)
        )
    except OSError as error:
        if error.errno == errno.ENOSPC:
            raise
        reason = " ".join(str(error).split())
        raise OSError(f"{name} is no folder, and could not be had from the hub: {reason}") from None


def locate(model: str | os.PathLike[str], revision: str | None = None) -> Path:
    """The folder of a model that is given as one, or as OWNER/NAME on the Hugging Face hub.

    A model from the hub is fetched at `revision`, and its folder is named after the commit.
    """
    path = Path(model)
    if path.is_dir():
        return path
    if path.exists():
        raise ValueError(f"{path} is a file; expected a model's folder")
    # A name whose parent folder exists is taken for a mistyped path, and is not sent to the hub.
    named = isinstance(model, str) and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", model, re.ASCII)
    if not named or path.parent.is_dir():
        raise ValueError(
            f"{path} does not exist; expected a model's folder, or OWNER/NAME on the hub"
        )
    return _download(str(model), revision)


def file_in(folder: Path, name: object, listed_by: Path) -> Path:
    if not isinstance(name, str) or Path(name).name != name:
        raise ValueError(f"{listed_by} lists the file {name!r}; expected a name in its own folder")
    return folder / name


def tensor_files(folder: Path, stem: str) -> list[Path]:
    """STEM.safetensors, or the shards that its index lists."""
    whole, index = folder / f"{stem}.safetensors", folder / f"{stem}.safetensors.index.json"
    if whole.exists():
        return [whole]
    if not index.exists():
        pickles = "; pickled .bin files are not read" if any(folder.glob("*.bin")) else ""
        raise ValueError(f"{folder} has neither {whole.name} nor {index.name}{pickles}")
    shards = read_json_object(index).get("weight_map")
    if not isinstance(shards, dict):
        raise ValueError(f"{index} has no weight_map; expected a sharded checkpoint's index")
    return sorted({file_in(folder, name, index) for name in shards.values()})


class Tensors:
    """The tensors of some files. `get` maps one into memory, for as long as its result lives."""

    def __init__(self, folder: Path, files: Iterable[Path]) -> None:
        self.folder = folder
        self.files: dict[str, Path] = {}
        for path in files:
            with open_safetensors(path, "pt") as file:
                names = file.keys()
            for name in names:
                if self.files.setdefault(name, path) != path:
                    raise ValueError(f"{self.files[name]} and {path} both hold {name}")
        # Old checkpoints hold the rotary frequencies, which the config determines.
        self.unread = {name for name in self.files if not name.endswith("rotary_emb.inv_freq")}

    def __contains__(self, name: str) -> bool:
        return name in self.files

    def blocks(self) -> int:
        return len({name.split(".")[2] for name in self.files if name.startswith("model.layers.")})

    def nbytes(self) -> int:
        """The size of the tensors: that of the files, less their headers."""
        return sum(
            path.stat().st_size - 8 - int.from_bytes(first_bytes(path)[:8], "little")
            for path in set(self.files.values())
        )

    def get(
        self, name: str, shape: Sequence[int] | None, dtypes: Sequence[torch.dtype] | None = FLOATS
    ) -> Tensor:
        if name not in self.files:
            raise ValueError(f"{self.folder} has no tensor {name}, which the model needs")
        with open_safetensors(self.files[name], "pt") as file:
            tensor: Tensor = file.get_tensor(name)
        self.unread.discard(name)
        where = f"{self.files[name]}: {name}"
        if dtypes is not None and tensor.dtype not in dtypes:
            raise ValueError(f"{where} is {tensor.dtype}; expected {' or '.join(map(str, dtypes))}")
        if shape is not None and list(tensor.shape) != list(shape):
            raise ValueError(
                f"{where} has shape {list(tensor.shape)}; config.json calls for {list(shape)}"
            )
        return tensor

    def expect_all_read(self) -> None:
        """Raises if a tensor is unused: ignoring one, such as a bias, would change the model."""
        if self.unread:
            name = min(self.unread)
            raise ValueError(f"{self.files[name]} holds {name}, for which config.json has no place")


def sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def model_digest(tensors: Tensors) -> str:
    """The SHA-256 by which a checkpoint knows its original: of the config and the weights."""
    files = [tensors.folder / "config.json", *sorted(set(tensors.files.values()))]
    return hashlib.sha256("".join(map(sha256, files)).encode()).hexdigest()


def load_tokenizer(model: str | os.PathLike[str]) -> Any:
    """The tokenizer of a model, quantised or not."""
    folder = locate(model)
    if not any(
        (folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")
    ):
        raise ValueError(f"{folder} has no tokenizer; expected tokenizer.json")
    try:
        return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # The tokenizers library raises plain Exceptions.
        raise ValueError(f"the tokenizer in {folder} cannot be read: {error!r}") from None
