"""The settings of `quantize`. They are outside `models` so that --help needs no torch."""

import dataclasses
from typing import NamedTuple


class Scheme(NamedTuple):
    weights: str
    activations: str


SCHEMES = {
    "w4a8": Scheme("int4", "int8"),
    "w4a4": Scheme("int4", "int4"),
    "mxfp4": Scheme("mxfp4", "mxfp4"),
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
    transform: str = "learned"
    rounding: str = "gptq"
    samples: int = 96
    length: int = 256
    steps: int = 32
    seed: int = 0

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if (value := getattr(self, name)) not in choices:
                raise ValueError(f"{name} is {value!r}; expected {', '.join(choices)}")
        for name, (least, most) in LIMITS.items():
            if type(value := getattr(self, name)) is not int or not least <= value <= most:
                raise ValueError(
                    f"{name} is {value!r}; expected a whole number from {least} to {most}"
                )
