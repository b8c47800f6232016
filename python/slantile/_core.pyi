from collections.abc import Callable
from typing import Any, Literal, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from slantile._plan import Plan, Trial
from slantile._quant import FlatPlan, PackedQuantized, Quantized

# NumPy's, torch's, or any other with DLPack. No one protocol describes them all.
_Array: TypeAlias = Any
# A name such as "bfloat16" or "bf16", or a NumPy or torch type.
_DType: TypeAlias = object

__version__: str
has_cuda: bool

class NzMatrix:
    def __init__(self, data: _Array, shape: tuple[int, int]) -> None: ...
    @property
    def data(self) -> _Array: ...
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def dtype(self) -> str: ...
    @property
    def transposed(self) -> bool: ...
    @property
    def T(self) -> NzMatrix: ...

class PackedMatrix:
    @property
    def shape(self) -> tuple[int, int]: ...
    @property
    def dtype(self) -> str: ...

class ReadProbe:
    def __init__(self, size: int) -> None: ...
    def measure(self) -> float: ...

def measure_int8_rate(seconds: float) -> float: ...
def measure_bf16_rate(seconds: float) -> float: ...
def measure_fma_rate(seconds: float) -> float: ...
def matmul(
    a: _Array,
    b: _Array,
    *,
    bias: _Array | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: _Array | None = None,
    out_dtype: _DType = None,
    plan: Plan | None = None,
) -> _Array: ...
def linear(x: _Array, weight: _Array, bias: _Array | None, transposed: bool) -> _Array: ...
def dot(x: _Array, y: _Array) -> Any: ...  # a float, or on CUDA a tensor
def masked_bmm(
    a: _Array,
    b: _Array,
    *,
    mask: _Array | None = None,
    lengths: _Array | None = None,
    n_lengths: _Array | None = None,
    k_lengths: _Array | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out: _Array | None = None,
    out_dtype: _DType = None,
    plan: Plan | None = None,
) -> _Array: ...
def grouped_matmul(
    a: _Array,
    b: _Array,
    group_sizes: _Array,
    *,
    out: _Array | None = None,
    out_dtype: _DType = None,
    plan: Plan | None = None,
) -> _Array: ...
def flat_quant(
    x: _Array,
    p1: _Array,
    p2: _Array | None = None,
    *,
    format: str = "int4",
    clip_ratio: float = 1.0,
    dst_max: float = 0.0,
    strategy: str | None = None,
) -> Quantized: ...
def quantize(
    x: _Array, format: str = "int4", *, clip_ratio: float = 1.0, dst_max: float = 0.0
) -> Quantized: ...
def dequantize(q: Quantized) -> _Array: ...
def quant_matmul(
    xq: Quantized,
    wq: Quantized | PackedQuantized,
    *,
    bias: _Array | None = None,
    out: _Array | None = None,
    out_dtype: _DType = None,
) -> _Array: ...
def pack(b: _Array) -> Any: ...
def to_nz(x: _Array) -> NzMatrix: ...
def from_nz(z: NzMatrix | PackedMatrix) -> _Array: ...
def tile_order(
    rows: int, cols: int, order: str = "diagonal", group: int = 8
) -> NDArray[np.int64]: ...
@overload
def plan(
    *,
    op: Literal["flat_quant"],
    tokens: int,
    m: int,
    n: int,
    has_p2: bool = True,
    strategy: str | None = None,
) -> FlatPlan: ...
@overload
def plan(
    *,
    m: int,
    k: int,
    n: int,
    dtype: _DType = "bfloat16",
    b_dtype: _DType = None,
    a_layout: str = "row",
    b_layout: str = "row",
    op: str = "matmul",
    batch: int = 1,
    device: object = None,
) -> Plan: ...
def candidates(
    *,
    m: int,
    k: int,
    n: int,
    dtype: _DType = "bfloat16",
    b_dtype: _DType = None,
    a_layout: str = "row",
    b_layout: str = "row",
    op: str = "matmul",
    batch: int = 1,
    device: object = None,
) -> list[Plan]: ...
def tune(
    *,
    m: int,
    k: int,
    n: int,
    dtype: _DType = "bfloat16",
    b_dtype: _DType = None,
    a_layout: str = "row",
    b_layout: str = "row",
    op: str = "matmul",
    batch: int = 1,
    device: object = None,
    on_trial: Callable[[Trial], object] | None = None,
) -> Plan: ...
def info() -> dict[str, Any]: ...
def get_num_threads() -> int: ...
def set_num_threads(count: int) -> None: ...
def set_isa(name: str) -> None: ...

class CommunicationError(RuntimeError): ...

class Group:
    @staticmethod
    def over_mpi4py(comm: object, threads_may_call: bool, /) -> Group: ...
    @staticmethod
    def over(transport: object, /) -> Group: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def all_gather_matmul(
        self,
        a: _Array,
        b: _Array,
        bias: _Array | None,
        chunks: int | None,
        out: _Array | None,
        out_dtype: _DType,
        timeout: float,
        trace: object,
        return_gathered: bool,
        /,
    ) -> _Array: ...
    def matmul_reduce_scatter(
        self,
        a: _Array,
        b: _Array,
        bias: _Array | None,
        chunks: int | None,
        out: _Array | None,
        out_dtype: _DType,
        timeout: float,
        trace: object,
        wire_dtype: _DType,
        rows: int | None,
        /,
    ) -> _Array: ...
    def matmul_all_reduce(
        self,
        a: _Array,
        b: _Array,
        bias: _Array | None,
        chunks: int | None,
        out: _Array | None,
        out_dtype: _DType,
        timeout: float,
        trace: object,
        wire_dtype: _DType,
        /,
    ) -> _Array: ...
