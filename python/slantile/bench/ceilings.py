"""The hardware's peak rates of arithmetic and of reading memory, which the suites share."""

import functools

import slantile as st
from slantile import _core
from slantile.bench.case import Ceiling

READ_BYTES = 2**30
_NATIVE_BF16 = ("avx512_bf16", "amx")


@functools.cache
def _read_probe() -> _core.ReadProbe:
    return _core.ReadProbe(READ_BYTES)


FMA = Ceiling("FMA ceiling", "GFLOP/s", _core.measure_fma_rate)
BF16 = Ceiling("bf16 ceiling", "GFLOP/s", _core.measure_bf16_rate)
INT8 = Ceiling("int8 ceiling", "GOP/s", _core.measure_int8_rate)
READ = Ceiling("read ceiling", "GB/s", lambda _seconds: _read_probe().measure())


def arithmetic_ceiling(dtype: str) -> Ceiling:
    """The ceiling of the instructions that multiply this type on the active instruction set."""
    return BF16 if dtype == "bfloat16" and st.info()["isa"] in _NATIVE_BF16 else FMA
