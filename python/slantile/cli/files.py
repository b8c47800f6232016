"""Arrays in files: `x.npy`, `x.safetensors[:tensor]` or `x.safetensors.index.json:tensor`."""

import difflib
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import safetensors
import safetensors.numpy
from numpy.typing import NDArray

from slantile._files import first_bytes, open_safetensors
from slantile._folders import shards


class Location(NamedTuple):
    path: Path
    tensor: str | None

    @classmethod
    def parse(cls, text: str) -> "Location":
        # Paths and tensor names may both hold colons.
        named = re.fullmatch(r"(.*?\.(?:safetensors|json)):(.*)", text, re.IGNORECASE | re.DOTALL)
        return cls(Path(named[1]), named[2] or None) if named else cls(Path(text), None)

    @property
    def suffix(self) -> str:
        return self.path.suffix.lower()


def bfloat16_from_bits(bits: NDArray[Any]) -> NDArray[Any]:
    """16-bit integers, in either byte order, taken as bfloat16."""
    values: NDArray[Any] = bits.astype(bits.dtype.name, copy=False).view(ml_dtypes.bfloat16)
    return values


def _read_npy(path: Path) -> NDArray[Any]:
    head = first_bytes(path)
    try:
        array: NDArray[Any] = np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except Exception as error:  # NumPy raises many kinds of exception for a damaged header.
        raise ValueError(f"{path} cannot be read as a .npy file of numbers: {error}") from None
    if array.dtype != np.dtype("V2"):
        return array
    # NumPy saves bfloat16 as two opaque bytes, and on loading forgets their order.
    bits = array.view(">u2" if b"'>V2'" in head else "<u2")
    return bfloat16_from_bits(bits)


def _choose_tensor(location: Location, names: Collection[str]) -> str:
    path, wanted = location
    if wanted is None and len(names) == 1:
        return next(iter(names))
    if wanted is not None and wanted in names:
        return wanted
    similar = difflib.get_close_matches(wanted or "", names) or sorted(names)[:3]
    hint = f" such as {', '.join(similar)}" if similar else ""
    if wanted is None:
        raise ValueError(f"{path} holds {len(names)} tensors{hint}; name one as {path}:NAME")
    raise ValueError(f"{path} has no tensor {wanted!r}; it holds {len(names)}{hint}")


def _read_safetensors(location: Location) -> NDArray[Any]:
    with open_safetensors(location.path) as file:
        name = _choose_tensor(location, file.keys())
        stored = file.get_slice(name).get_dtype()
        if not re.fullmatch(r"B?F16|F32|F64|[IU]\d+|BOOL", stored):
            raise TypeError(f"{location.path}:{name} has type {stored}; expected BF16, F16 or F32")
        array: NDArray[Any] = file.get_tensor(name)
    return array


def _find_shard(index: Location) -> Location:
    files = shards(index.path)
    name = _choose_tensor(index, files)
    return Location(files[name], name)


def read_array(text: str) -> NDArray[Any]:
    """The array at a location. Nothing is ever unpickled."""
    location = Location.parse(text)
    if location.suffix == ".npy":
        return _read_npy(location.path)
    if location.suffix == ".safetensors":
        return _read_safetensors(location)
    if location.suffix == ".json":
        return _read_safetensors(_find_shard(location))
    raise ValueError(f"{text}: expected FILE.npy, FILE.safetensors[:NAME] or FILE.index.json:NAME")


def output_location(text: str, default_tensor: str) -> Location:
    """Parses an output's location, and refuses a file whose other tensors would be lost."""
    location = Location.parse(text)
    if location.suffix == ".npy":
        return location
    if location.suffix != ".safetensors":
        raise ValueError(f"{text}: expected an output named FILE.npy or FILE.safetensors[:NAME]")
    name = location.tensor or default_tensor
    if name == "__metadata__":
        raise ValueError(f"{text}: the format reserves the name {name}")
    if location.path.is_file() and location.path.stat().st_size > 0:
        with open_safetensors(location.path) as file:
            others = sorted(set(file.keys()) - {name})
        if others:
            raise ValueError(
                f"{location.path} holds other tensors, such as {others[0]}, which would be lost"
            )
    return Location(location.path, name)


def write_array(location: Location, array: NDArray[Any], draft: Path) -> None:
    """Write a contiguous array to `draft`, in the format of `location`."""
    try:
        if location.tensor is None:
            with draft.open("wb") as file:
                np.save(file, array, allow_pickle=False)
        else:
            safetensors.numpy.save_file({location.tensor: array}, draft)
    except (OSError, safetensors.SafetensorError) as error:
        raise OSError(f"{location.path} could not be written: {error}") from None
