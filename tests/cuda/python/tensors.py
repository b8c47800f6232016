"""Operands on the device. On coarse values every sum is exact, so any order gives the same bits."""

import math

import emulator
import ml_dtypes
import numpy as np
import torch

DEVICE = "cpu" if emulator.CORE else "cuda"
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
LAYOUTS = ("row", "col", "padded row", "padded col", "shifted", "strided")


def coarse(*shape, dtype=torch.bfloat16):
    return (torch.randint(-15, 16, shape, device=DEVICE) / 16).to(dtype)


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device=DEVICE).to(dtype)


def numbers(values, dtype=torch.int64):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


def laid_out(values, layout, fill=math.nan):
    """A copy with `fill` in every gap. Padded lines are aligned to 16 bytes whatever their size."""
    if layout.endswith("col"):
        return laid_out(values.mT, layout.replace("col", "row"), fill).mT
    *outer, cols = values.shape
    width, part = {
        "row": (cols, slice(None)),
        "padded row": (cols // 8 * 8 + 8, slice(cols)),
        "shifted": (cols + 1, slice(1, None)),
        "strided": (2 * cols, slice(None, None, 2)),
    }[layout]
    return values.new_full((*outer, width), fill)[..., part].copy_(values)


def on_cpu(tensor):
    """As a NumPy array, which the CPU's kernels take."""
    if tensor.dtype == torch.bfloat16:
        return tensor.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.cpu().numpy()


def assert_same(got, expected):
    assert got.device.type == DEVICE
    if isinstance(expected, np.ndarray):
        assert on_cpu(got).dtype == expected.dtype
        np.testing.assert_array_equal(
            on_cpu(got).astype(float), expected.astype(float), strict=True
        )
    else:
        torch.testing.assert_close(got, expected.to(got.dtype), rtol=0, atol=0, equal_nan=True)


def assert_close_to_product(got, a, b):
    """Within what f32 sums in any order, rounded either way, can lose."""
    a, b = a.double(), b.double()
    allowed = (a.shape[-1] + 1) * 2.0**-23 * (a.abs() @ b.abs())
    assert got.dtype == torch.float32
    assert ((got.double() - a @ b).abs() <= allowed).all()
