"""The float32 products that calibration is made of."""

import torch
from torch import Tensor

from slantile.torch import ops


def product(a: Tensor, b: Tensor, bias: Tensor | None = None) -> Tensor:
    """a @ b + bias, with gradients. On a GPU, torch multiplies."""
    if a.is_cpu:
        result: Tensor = ops.matmul(a, b, bias)
        return result
    return a @ b if bias is None else torch.addmm(bias, a, b)


def kronecker(rows: Tensor, p1: Tensor, p2: Tensor) -> Tensor:
    """p1 @ x @ p2 for each row x, seen as a matrix."""
    right = product(rows.reshape(-1, len(p2)), p2).view(-1, len(p1), len(p2))
    return torch.bmm(p1.expand(len(right), -1, -1), right).flatten(1)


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


def relative_error(rows: Tensor, exact: Tensor) -> Tensor:
    """The mean over tokens of the squared relative error."""
    return ((rows - exact) * importance(exact)).square().mean()
