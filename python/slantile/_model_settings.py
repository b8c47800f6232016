"""The settings of `quantize`. They are outside `models` so that --help needs no torch."""

import dataclasses
from typing import NamedTuple


class Scheme(NamedTuple):
    """The formats of the blocks, and of the two tables. A tied embedding is the head."""

    weights: str
    activations: str
    head: str = "int8"
    embedding: str = "int8"
    mixes: bool = False  # whether `Settings.bits` gives some layers wider weights


SCHEMES = {
    "w4a8": Scheme("int4", "int8", "int6", "int5", mixes=True),
    "w4a4": Scheme("int4", "int4"),
    "mxfp4": Scheme("mxfp4", "mxfp4"),
    "w8a8": Scheme("int8", "int8"),
}
CHOICES = {
    "scheme": tuple(SCHEMES),
    "transform": ("learned", "random", "none"),
    "rounding": ("gptq", "nearest"),
}
# The least and the greatest value of each numeric setting.
LIMITS = {"samples": (1, 2**16), "length": (16, 2**15), "steps": (0, 2**20), "seed": (0, 2**32 - 1)}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    scheme: str = "w4a8"
    bits: float = 4.5
    transform: str = "learned"
    rounding: str = "gptq"
    samples: int = 64
    length: int = 256
    steps: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} is {value!r}; expected {', '.join(choices)}")
        if type(self.bits) not in (int, float) or not 4 <= self.bits <= 8:
            raise ValueError(f"bits is {self.bits!r}; expected a number from 4 to 8")
        if self.bits != Settings.bits and not SCHEMES[self.scheme].mixes:
            raise ValueError(f"bits is {self.bits!r}, but {self.scheme} has one format; use w4a8")
        for name, (least, most) in LIMITS.items():
            if type(value := getattr(self, name)) is not int or not least <= value <= most:
                raise ValueError(
                    f"{name} is {value!r}; expected a whole number from {least} to {most}"
                )
