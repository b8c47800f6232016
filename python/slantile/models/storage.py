"""Stored tensors and tokenizers, as torch and transformers hold them."""

import os
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from torch import Tensor

from slantile._folders import locate
from slantile._tensors import Array, TensorFiles

FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def as_tensor(array: Array) -> Tensor:
    """A view of the array. torch.from_numpy does not take bfloat16."""
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array)


class Tensors(TensorFiles):
    def get(
        self, name: str, shape: Sequence[int] | None, dtypes: Sequence[torch.dtype] | None = FLOATS
    ) -> Tensor:
        names = [str(dtype).removeprefix("torch.") for dtype in dtypes] if dtypes else None
        return as_tensor(self.mapped(name, shape, names))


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
