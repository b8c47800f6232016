from collections.abc import Callable
from typing import Any, Literal, TypeAlias, TypedDict, overload, type_check_only

import numpy as np
from numpy.typing import NDArray
from typing_extensions import NotRequired, Unpack

from slantile._plan import Plan, Trial
from slantile._quant import FlatPlan, PackedQuantized, Quantized

# NumPy's, torch's, or any other with DLPack. No one protocol describes them all.
_Array: TypeAlias = Any
# A name such as "bfloat16" or "bf16", or a NumPy or torch type.
_DType: TypeAlias = object

__version__: str
has_cuda: bool

@type_check_only
class _Problem(TypedDict):
    m: int
    k: int
    n: int
    dtype: NotRequired[_DType]
    b_dtype: NotRequired[_DType]
    a_layout: NotRequired[str]
    b_layout: NotRequired[str]
    op: NotRequired[str]
    batch: NotRequired[int]
    device: NotRequired[object]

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
def plan(**problem: Unpack[_Problem]) -> Plan: ...
def candidates(**problem: Unpack[_Problem]) -> list[Plan]: ...
def tune(
    *, on_trial: Callable[[Trial], object] | None = None, **problem: Unpack[_Problem]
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
    def all_gather_matmul(self, *arguments: object) -> _Array: ...
    def matmul_reduce_scatter(self, *arguments: object) -> _Array: ...
    def matmul_all_reduce(self, *arguments: object) -> _Array: ...
