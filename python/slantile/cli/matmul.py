"""`slantile matmul`."""

import argparse
import time
from typing import Any

import numpy as np
from numpy.typing import NDArray

import slantile as st
from slantile._files import replacing
from slantile.cli import common, files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "An array is FILE.npy, FILE.safetensors:NAME (NAME is optional in a file of one tensor), "
        "or FILE.safetensors.index.json:NAME for a sharded checkpoint."
    )
    parser.add_argument("a", metavar="A", help="[..., M, K]")
    parser.add_argument("b", metavar="B", help="[..., K, N]")
    parser.add_argument(
        "-o", "--output", metavar="C", required=True, help="where to write alpha * A @ B + bias"
    )
    parser.add_argument("--bias", metavar="BIAS", help="[N]")
    parser.add_argument("--alpha", type=float, default=1.0, help="default: 1")
    parser.add_argument("--transpose-a", action="store_true", help="A is stored [K, M]")
    parser.add_argument(
        "--transpose-b", action="store_true", help="B is stored [N, K], as nn.Linear's weight is"
    )
    common.add_dtype(parser, "--dtype", "convert the inputs to this type first")
    common.add_dtype(parser, "--out-dtype", "the type of C (default: that of A)")
    parser.add_argument(
        "--raw-bfloat16", action="store_true", help="16-bit integers hold the bits of bfloat16"
    )
    common.add_json(parser)


def _read_operand(text: str, args: argparse.Namespace, transpose: bool = False) -> NDArray[Any]:
    array = files.read_array(text)
    if array.dtype.name in ("int16", "uint16"):
        if not args.raw_bfloat16:
            raise TypeError(
                f"{text} has type {array.dtype.name}; if it holds the bits of bfloat16, "
                "pass --raw-bfloat16"
            )
        array = files.bfloat16_from_bits(array)

    if array.dtype.name not in common.DTYPES and array.dtype.kind not in "biuf":
        raise TypeError(f"{text} has type {array.dtype.name}; expected real numbers")
    if args.dtype is not None:
        with np.errstate(over="ignore"):
            converted = array.astype(args.dtype, copy=False)
        if converted is not array and np.isinf(converted).sum() > np.isinf(array).sum():
            raise ValueError(f"{text} has values too large for {args.dtype}")
        array = converted
    elif array.dtype.name not in common.DTYPES:
        raise TypeError(
            f"{text} has type {array.dtype.name}; expected bfloat16, float16 or float32 "
            "(--dtype float32 converts it)"
        )
    return array.mT if transpose and array.ndim > 1 else array


def run(args: argparse.Namespace) -> int:
    output = files.output_location(args.output, default_tensor="out")
    with replacing(output.path) as draft:
        a = _read_operand(args.a, args, args.transpose_a)
        b = _read_operand(args.b, args, args.transpose_b)
        bias = None if args.bias is None else _read_operand(args.bias, args)
        start = time.perf_counter()
        result = np.asarray(st.matmul(a, b, bias=bias, alpha=args.alpha, out_dtype=args.out_dtype))
        seconds = time.perf_counter() - start
        files.write_array(output, result, draft)

    if args.json:
        common.print_json(
            {
                "output": str(output.path),
                "tensor": output.tensor,
                "shape": result.shape,
                "dtype": result.dtype.name,
                "seconds": seconds,
            }
        )
    else:
        print(
            f"wrote {list(result.shape)} {result.dtype.name}; multiplied in {seconds * 1e3:.2f} ms"
        )
    return 0
