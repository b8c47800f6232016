"""The float32 products that calibration is made of."""

from collections.abc import Iterable

import torch
from torch import Tensor

from slantile import _core
from slantile.torch import ops

_TOKENS_PER_BATCH = 1024
_GRAM_ROWS = 256


def batches(rows: int, length: int = 1) -> list[slice]:
    """Cuts rows of tokens into batches of whole sequences of `length`."""
    step = length * max(1, _TOKENS_PER_BATCH // length)
    return [slice(start, start + step) for start in range(0, rows, step)]


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, with gradients. On a GPU, torch multiplies."""
    if a.is_cpu:
        result: Tensor = ops.matmul(a, b, bias)
        return result
    return a @ b if bias is None else torch.addmm(bias, a, b)


def kronecker(rows: Tensor, p1: Tensor, p2: Tensor) -> Tensor:
    """p1 @ x @ p2 for each row x, seen as a matrix."""
    right = product(rows.reshape(-1, len(p2)), p2).view(-1, len(p1), len(p2))
    return product(p1, right).flatten(1)


def gram(parts: Iterable[Tensor], size: int, like: Tensor) -> Tensor:
    """The sum of rows.T @ rows. A CPU rounds the rows to bfloat16 first, which can be faster."""
    total = like.new_zeros(size, size)
    for rows in parts:
        if not rows.is_cpu:
            total.addmm_(rows.T, rows)
            continue
        narrow = rows.bfloat16()
        # The result is symmetric, so only the part on and above the diagonal is computed.
        for start in range(0, size, _GRAM_ROWS):
            some, rest = narrow[:, start : start + _GRAM_ROWS], narrow[:, start:]
            total[start : start + _GRAM_ROWS, start:] += _core.matmul(
                some.T, rest, out_dtype=torch.float32
            )
    return total.triu_().add_(total.triu(1).T)


def mean_square(rows: Tensor) -> Tensor:
    """The mean of the squares in each row, as a column."""
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return norms.square() / rows.shape[1]


def importance(exact: Tensor) -> Tensor:
    """The weight of each token's error, as a column: the inverse of the token's root mean square.

    A few tokens are a thousand times larger than the others, and would dominate the error. The
    next layer normalises each token, so it is the relative error that matters.
    """
    sizes = mean_square(exact)
    return sizes.clamp(min=max(1e-3 * float(sizes.median()), 1e-20)).rsqrt()
