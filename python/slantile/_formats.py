"""The table of quantised formats, as the extension reports it from slantile/formats.hpp."""

import dataclasses

from slantile import _core


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    bits: int  # of one code
    group: int  # the values that share an E8M0 scale; with 0, a row has one float32 scale
    code_dtype: str
    scale_dtype: str
    weight_formats: tuple[str, ...]  # those that multiply with activations in this format

    def code_shape(self, rows: int, cols: int) -> tuple[int, ...]:
        return rows, (cols * self.bits + 7) // 8

    def scale_shape(self, rows: int, cols: int) -> tuple[int, ...]:
        return (rows, (cols + self.group - 1) // self.group) if self.group else (rows,)


FORMATS = {name: Format(**fields) for name, fields in _core.formats().items()}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"format is {name!r}; expected one of {', '.join(FORMATS)}")
    return FORMATS[name]


def weight_format(activations: str) -> str:
    """The usual format of the weights that multiply with activations in this format."""
    if not (formats := format_named(activations).weight_formats):
        raise ValueError(f"format is {activations!r}, which only weights can have")
    return formats[0]
