"""The table of quantised formats, as the extension reports it from slantile/formats.hpp."""

import dataclasses

from slantile import _core


@dataclasses.dataclass(frozen=True, kw_only=True)
class Format:
    bits: int  # of one code
    codebook: bool  # whether codes index a table; if not, they are two's complement
    group: int  # the values that share an E8M0 scale; with 0, a row has one float32 scale
    code_dtype: str
    scale_dtype: str
    weight_formats: tuple[str, ...]  # those that multiply with activations in this format

    def code_shape(self, rows: int, cols: int) -> tuple[int, ...]:
        return rows, cols if self.bits > 4 else (cols + 1) // 2

    def scale_shape(self, rows: int, cols: int) -> tuple[int, ...]:
        return (rows, (cols + self.group - 1) // self.group) if self.group else (rows,)

    def packed_shapes(self, rows: int, cols: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of the two uint8 arrays of a PackedQuantized: its codes and its scales."""
        strips, groups = (rows + 15) // 16, (cols + 31) // 32
        scales = (strips, groups, 16) if self.group else (strips, 16, 4)
        return (strips, self.bits * groups, 16, 4), scales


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
