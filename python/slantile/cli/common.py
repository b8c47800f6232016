"""Options and formatting that several commands share."""

import argparse
import json
from collections.abc import Mapping
from typing import Any

from slantile._formats import FORMATS, weight_format

_SHORT_DTYPES = {"bf16": "bfloat16", "f16": "float16", "f32": "float32"}
DTYPES = tuple(_SHORT_DTYPES.values())
LAYOUTS = ("row", "col", "nz", "nz_transposed", "strided")
QUANT_OPERATORS = ("quant_matmul", "grouped_quant_matmul")
OPERATORS = ("matmul", "masked_bmm", "grouped_matmul", *QUANT_OPERATORS)


def size(text: str) -> int:
    """An argparse type: a positive 64-bit integer."""
    if not (text.isdecimal() and 0 < int(text) < 2**63):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to 2^63 - 1")
    return int(text)


def add_dtype(
    parser: argparse.ArgumentParser, flag: str, help: str, default: str | None = None
) -> None:
    parser.add_argument(
        flag,
        type=lambda text: _SHORT_DTYPES.get(text, text),
        choices=DTYPES,
        default=default,
        help=help,
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_problem_options(
    parser: argparse.ArgumentParser, operators: tuple[str, ...] = OPERATORS
) -> None:
    """Everything about a problem but its sizes."""
    add_dtype(parser, "--dtype", "the type of a (default: bfloat16)")
    add_dtype(parser, "--b-dtype", "the type of b (default: that of a)")
    parser.add_argument("--a-layout", choices=LAYOUTS, help="default: row")
    parser.add_argument(
        "--b-layout", choices=LAYOUTS, help="default: row; nn.Linear's is col, and packed is nz"
    )
    parser.add_argument("--op", choices=operators, help="default: matmul")
    parser.add_argument("--batch", type=size, help="how many such products (default: 1)")
    parser.add_argument(
        "--a-format", choices=FORMATS, help="for quant_matmul: of the activations (default: int8)"
    )
    parser.add_argument(
        "--b-format",
        choices=FORMATS,
        help="for quant_matmul: of the weights (default: one that suits the activations)",
    )


FLOAT_OPTIONS = ("dtype", "b_dtype", "a_layout")
QUANT_OPTIONS = ("a_format", "b_format")
PROBLEM_OPTIONS = (*FLOAT_OPTIONS, *QUANT_OPTIONS, "b_layout", "op", "batch")


def given_problem_options(args: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in PROBLEM_OPTIONS if (value := getattr(args, name)) is not None}


def complete_problem(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords for `slantile.plan`: these fields, and defaults for the others that apply."""
    op = fields.get("op", "matmul")
    for name in FLOAT_OPTIONS if op in QUANT_OPERATORS else QUANT_OPTIONS:
        if name in fields:
            raise ValueError(f"--{name.replace('_', '-')} does not apply to --op {op}")
    defaults: dict[str, Any]
    if op in QUANT_OPERATORS:
        a_format = fields.get("a_format", "int8")
        defaults = {"a_format": a_format, "b_format": weight_format(a_format), "b_layout": "col"}
    else:
        defaults = {"dtype": "bfloat16", "b_dtype": None, "a_layout": "row", "b_layout": "row"}
    return {name: fields[name] for name in "mkn"} | defaults | {"op": op, "batch": 1, **fields}


def print_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def print_fields(fields: Mapping[str, object]) -> None:
    width = max(map(len, fields))
    for name, value in fields.items():
        print(f"{name:<{width}}  {value}")


def format_bytes(count: int) -> str:
    return f"{count / 2**20:.4g} MiB" if count >= 2**20 else f"{count / 2**10:.4g} KiB"


def format_caches(info: Mapping[str, int]) -> str:
    return ", ".join(f"L{level} {format_bytes(info[f'l{level}_bytes'])}" for level in (1, 2, 3))
