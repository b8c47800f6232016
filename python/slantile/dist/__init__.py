"""Tensor-parallel products that hide their communication behind arithmetic.

`group` is an mpi4py communicator or a torch.distributed process group; None is torch's default
one. Every rank makes the same calls in the same order. If one rank's arguments are bad, or ranks
disagree, all raise ValueError or TypeError and the group stays usable. If a rank dies, or keeps the
others waiting for `timeout` seconds, they raise CommunicationError.

`chunks` is about how many pieces the rows are cut into; it changes no bit of a result. `trace` is a
list that receives (activity, begin, end) tuples, in seconds since the call began.
"""

from typing import Any

from slantile._core import CommunicationError
from slantile.dist._groups import is_mpi, resolve, torch_group

__all__ = [
    "CommunicationError",
    "all_gather_matmul",
    "matmul_all_reduce",
    "matmul_reduce_scatter",
    "rank_and_size",
]

_Trace = list[tuple[str, float, float]]


def all_gather_matmul(
    a: Any,
    b: Any,
    group: Any = None,
    *,
    bias: Any = None,
    return_gathered: bool = False,
    chunks: int | None = None,
    out: Any = None,
    out_dtype: object = None,
    timeout: float = 300,
    trace: _Trace | None = None,
) -> Any:
    """concat(a_0, a_1, ...) @ b + bias, where rank r has a [m_r, K], b [K, n_r] and bias [n_r].

    With `return_gathered`, the pair of that and the concatenation.
    """
    return resolve(group, timeout).all_gather_matmul(
        a, b, bias, chunks, out, out_dtype, timeout, trace, return_gathered
    )


def matmul_reduce_scatter(
    a: Any,
    b: Any,
    group: Any = None,
    *,
    bias: Any = None,
    chunks: int | None = None,
    out: Any = None,
    out_dtype: object = None,
    wire_dtype: object = "float32",
    rows: int | None = None,
    timeout: float = 300,
    trace: _Trace | None = None,
) -> Any:
    """This rank's row block of sum(a_r @ b_r) + bias, where rank r has a [M, k_r] and b [k_r, N].

    Blocks are cut as numpy.array_split does, unless each rank names its own number of `rows`. Every
    rank passes the same `bias`. Each product is rounded to `wire_dtype` before the sum.
    """
    return resolve(group, timeout).matmul_reduce_scatter(
        a, b, bias, chunks, out, out_dtype, timeout, trace, wire_dtype, rows
    )


def matmul_all_reduce(
    a: Any,
    b: Any,
    group: Any = None,
    *,
    bias: Any = None,
    chunks: int | None = None,
    out: Any = None,
    out_dtype: object = None,
    wire_dtype: object = "float32",
    timeout: float = 300,
    trace: _Trace | None = None,
) -> Any:
    """sum(a_r @ b_r) + bias on every rank, bit for bit, where rank r has a [M, k_r] and b [k_r, N].

    Every rank passes the same `bias`. Each product is rounded to `wire_dtype` before the sum.
    """
    return resolve(group, timeout).matmul_all_reduce(
        a, b, bias, chunks, out, out_dtype, timeout, trace, wire_dtype
    )


def rank_and_size(group: Any = None) -> tuple[int, int]:
    """This process's rank in either kind of group, and the number of ranks. Not collective."""
    if is_mpi(group):
        return group.rank, group.size
    group = torch_group(group)
    return group.rank(), group.size()
