"""The ceilings that the suites share."""

import functools

from slantile import _core
from slantile.bench.case import Ceiling

READ_BYTES = 2**30


@functools.cache
def _read_probe() -> _core.ReadProbe:
    return _core.ReadProbe(READ_BYTES)


FMA = Ceiling("FMA ceiling", "GFLOP/s", _core.measure_fma_rate)
INT8 = Ceiling("int8 ceiling", "GOP/s", _core.measure_int8_rate)
READ = Ceiling("read ceiling", "GB/s", lambda _seconds: _read_probe().measure())
