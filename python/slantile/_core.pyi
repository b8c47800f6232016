from collections.abc import Callable
from typing import Any, overload

import numpy
import numpy.typing
import slantile._plan
import slantile._quant


__version__: str

has_cuda: bool = ...

def info() -> dict[str, Any]:
    """
    The version, processor, instruction sets, thread count and cache sizes.
    """

def get_num_threads() -> int:
    """How many threads a call may use."""

def set_num_threads(count: int) -> None:
    """Set the thread count for all calling threads. It changes no result."""

def set_isa(name: str) -> None:
    """Cap the instruction set, as SLANTILE_ISA does."""

class NzMatrix:
    """A matrix stored in blocks of 16 columns."""

    def __init__(self, data: Any, shape: tuple[int, int]) -> None:
        """
        Wrap `data` [ceil(C / 16), roundup(R, 16), 16] as an R x C matrix, without a copy.
        """

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> str: ...

    def __repr__(self) -> str: ...

    @property
    def data(self) -> Any: ...

    @property
    def transposed(self) -> bool: ...

    @property
    def T(self) -> NzMatrix: ...

    def __reduce__(self) -> tuple[Any, Any]: ...

def to_nz(x: object) -> NzMatrix:
    """A copy of a matrix in the NZ layout, padded with zeros."""

def from_nz(z: object) -> Any:
    """A row-major copy of an NzMatrix or a PackedMatrix."""

class PackedMatrix:
    """Weights laid out by `pack`."""

    @property
    def shape(self) -> tuple[int, int]: ...

    @property
    def dtype(self) -> str: ...

    def __repr__(self) -> str: ...

    def __getstate__(self) -> Any: ...

    def __setstate__(self, arg: object, /) -> None: ...

def pack(b: object) -> Any:
    """
    A copy of `b` [K, N] laid out for repeated use, accepted wherever `b` is.

    A stack [G, K, N] gives a list of G, and a Quantized gives a PackedQuantized.
    """

def measure_int8_rate(seconds: float) -> float:
    """
    Operations a second of 8-bit dot products in registers, on all threads.
    """

def measure_bf16_rate(seconds: float) -> float:
    """
    FLOP/s of bfloat16 products in registers: native ones if they are in use.
    """

def measure_fma_rate(seconds: float) -> float:
    """FLOP/s of float32 FMAs that touch only registers, on all threads."""

class ReadProbe:
    """A buffer that should be far larger than the caches."""

    def __init__(self, size: int) -> None: ...

    def measure(self) -> float:
        """Bytes a second over one pass."""

class CommunicationError(RuntimeError):
    """A rank died or stalled. The group cannot be used again."""

class Group:
    @staticmethod
    def over_mpi4py(arg0: object, arg1: bool, /) -> Group: ...

    @staticmethod
    def over(arg: object, /) -> Group: ...

    @property
    def rank(self) -> int: ...

    @property
    def size(self) -> int: ...

    def all_gather_matmul(self, arg0: object | None, arg1: object | None, arg2: object | None, arg3: object | None, arg4: object | None, arg5: object | None, arg6: object | None, arg7: object | None, arg8: object | None, /) -> Any: ...

    def matmul_reduce_scatter(self, arg0: object | None, arg1: object | None, arg2: object | None, arg3: object | None, arg4: object | None, arg5: object | None, arg6: object | None, arg7: object | None, arg8: object | None, arg9: object | None, /) -> Any: ...

    def matmul_all_reduce(self, arg0: object | None, arg1: object | None, arg2: object | None, arg3: object | None, arg4: object | None, arg5: object | None, arg6: object | None, arg7: object | None, arg8: object | None, /) -> Any: ...

def masked_bmm(a: object | None, b: object | None, *, mask: object | None = ..., lengths: object | None = ..., n_lengths: object | None = ..., k_lengths: object | None = ..., alpha: float = ..., beta: float = ..., out: object | None = ..., out_dtype: object | None = ..., plan: slantile._plan.Plan | None = ...) -> Any:
    """
    out[i] = alpha * (a[i] @ b[i]) + beta * out[i] on the valid part of each entry.

    Valid rows are those where `mask` [B, M] is not zero, or the first `lengths` [B].
    `n_lengths` and `k_lengths` limit columns and depth. The rest is never read, and is
    left alone in `out` or zero in a new result.
    """

def grouped_matmul(a: object | None, b: object | None, group_sizes: object | None, *, out: object | None = ..., out_dtype: object | None = ..., plan: slantile._plan.Plan | None = ...) -> Any:
    """
    Multiply the next group_sizes[g] rows of `a` [T, K] by b[g] [K, N], for each g.

    Rows past the last group are left alone in `out`, or zero in a new result.
    """

def matmul(a: object | None, b: object | None, *, bias: object | None = ..., alpha: float = ..., beta: float = ..., out: object | None = ..., out_dtype: object | None = ..., plan: slantile._plan.Plan | None = ...) -> Any:
    """
    out = alpha * (a @ b) + bias + beta * out, with numpy.matmul's shapes.

    Sums in float32 and rounds once, to `out_dtype` (default: the type of `out`, else of `a`).
    The result is an array of the same library as `a`.
    """

def linear(x: object, weight: object, bias: object | None, transposed: bool) -> Any:
    """
    x @ weight + bias, or x @ weight.T + bias, for layers that need no gradient.
    """

def dot(x: object | None, y: object | None) -> Any:
    """
    The sum of x * y for two 1-D arrays, within 1e-6 of sum(|x * y|) at any length.

    A float, or for CUDA tensors a float32 tensor with no dimensions.
    """

@overload
def plan(*, m: int, k: int, n: int, dtype: object = ..., b_dtype: object | None = ..., a_layout: str = ..., b_layout: str = ..., op: str = ..., batch: int = ..., device: object | None = ...) -> slantile._plan.Plan:
    """
    The Plan that would run: the tuned one if there is one, else the model's.
    """

@overload
def plan(*, op: str, tokens: int, m: int, n: int, has_p2: bool = ..., strategy: str | None = ...) -> slantile._quant.FlatPlan:
    """With op='flat_quant': the FlatPlan that would run on tokens of m x n."""

def candidates(*, m: int, k: int, n: int, dtype: object = ..., b_dtype: object | None = ..., a_layout: str = ..., b_layout: str = ..., op: str = ..., batch: int = ..., device: object | None = ...) -> list[slantile._plan.Plan]:
    """Every Plan that `tune` would try. The first is the model's."""

def tune(*, m: int, k: int, n: int, dtype: object = ..., b_dtype: object | None = ..., a_layout: str = ..., b_layout: str = ..., op: str = ..., batch: int = ..., device: object | None = ..., on_trial: Callable[[slantile._plan.Trial], object] | None = ...) -> slantile._plan.Plan:
    """
    Time the candidates on scratch operands, then store and return the best.

    `on_trial` is called with each Trial; if it raises, nothing is stored.
    """

def tile_order(rows: int, cols: int, order: str = ..., group: int = ...) -> numpy.typing.NDArray[numpy.int64]:
    """When each tile of a grid starts, as an int64 array [rows, cols]."""

def flat_quant(x: object | None, p1: object | None, p2: object | None = ..., *, format: object = ..., clip_ratio: float = ..., dst_max: float = ..., strategy: str | None = ...) -> slantile._quant.Quantized:
    """
    Quantise p1 @ (x[i] @ p2) for each token, in one pass.

    `x` is [T, M, N] or [..., M * N]; the result has shape (T, M * N). `p1` is not transposed.
    """

def quantize(x: object | None, format: object = ..., *, clip_ratio: float = ..., dst_max: float = ...) -> slantile._quant.Quantized:
    """Quantise the rows of `x` [..., H] to 'int4', 'int8' or 'mxfp4'."""

def dequantize(q: slantile._quant.Quantized | None) -> Any:
    """The float32 values that a Quantized stands for."""

def quant_matmul(xq: slantile._quant.Quantized | None, wq: slantile._quant.Quantized | slantile._quant.PackedQuantized | None, *, bias: object | None = ..., out: object | None = ..., out_dtype: object | None = ...) -> Any:
    """
    dequantize(xq) @ dequantize(wq).T + bias, on integer dot products.

    `wq` is [O, H], and may be packed. The result has the type `out_dtype` (default: that of `out`, else float32).
    """
