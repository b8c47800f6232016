"""A transformers model behind the decoder's interface, for a GPU and for simulated rounding."""

import copy
import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from slantile._architectures import read_model
from slantile.llm.session import TextModel


class _Cache:
    def __init__(self) -> None:
        # Without a config it keeps the keys outside a sliding window, so it can be cut anywhere.
        self.stored = transformers.DynamicCache()

    def __len__(self) -> int:
        return int(self.stored.get_seq_length())

    def truncate(self, size: int) -> None:
        if size < len(self):
            self.stored.crop(size - len(self))

    def copy(self) -> "_Cache":
        return copy.deepcopy(self)


class _Decoder:
    def __init__(self, model: Any) -> None:
        self.model = model
        # transformers has renamed this argument.
        is_renamed = "cache" in inspect.signature(model.forward).parameters
        self._keyword = "cache" if is_renamed else "past_key_values"

    def new_cache(self) -> _Cache:
        return _Cache()

    @torch.no_grad()
    def forward(self, batch: list[tuple[_Cache, list[int], int]]) -> Any:
        found = []
        for cache, tokens, rows in batch:
            logits = self.model(
                torch.tensor([tokens], device=self.model.device),
                use_cache=True,
                return_dict=True,
                logits_to_keep=max(rows, 1),
                **{self._keyword: cache.stored},
            ).logits
            found.append(logits[0, :rows].float().cpu().numpy())
        return np.concatenate(found)


class SteppedModel(TextModel):
    """It runs a batch one sequence at a time."""

    has_stable_bits = False

    def __init__(self, model: Any, folder: Path) -> None:
        self.folder, self.description = folder, read_model(folder)
        self.context, self.dtype = self.description.context, model.dtype
        self.decoder = _Decoder(model)
