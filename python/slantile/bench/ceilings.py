"""The ceilings that the suites share."""

import functools

import slantile as st
from slantile import _core
from slantile.bench.case import BEST_PEER, Ceiling

READ_BYTES = 2**30
NATIVE_BF16 = ("avx512_bf16", "amx")


@functools.cache
def _read_probe() -> _core.ReadProbe:
    return _core.ReadProbe(READ_BYTES)


FMA = Ceiling("FMA ceiling", "GFLOP/s", _core.measure_fma_rate)
BF16 = Ceiling("bf16 ceiling", "GFLOP/s", _core.measure_bf16_rate)
INT8 = Ceiling("int8 ceiling", "GOP/s", _core.measure_int8_rate)
READ = Ceiling("read ceiling", "GB/s", lambda _seconds: _read_probe().measure())


def of_products(dtype: str) -> Ceiling:
    return BF16 if dtype == "bfloat16" and st.info()["isa"] in NATIVE_BF16 else FMA


def product_targets(dtype: str, with_fmas: dict[str, float]) -> dict[str, float]:
    """Native bf16 has one goal: to match oneDNN, which is among the peers as torch."""
    return {BEST_PEER: 1.0} if with_fmas and of_products(dtype) is BF16 else with_fmas
