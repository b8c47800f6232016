"""What a new user does first. Run it with the Python of an environment that has slantile alone."""

import ctypes
import importlib.metadata
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import slantile as st

package = Path(st.__file__).parent
assert package.is_relative_to(sys.prefix), f"{package} is not the installed package"
assert st.__version__ == importlib.metadata.version("slantile")
assert (package / "py.typed").exists() and (package / "_core.pyi").exists()

rng = np.random.default_rng(0)
a, b = (rng.integers(-8, 8, shape) for shape in [(70, 600), (600, 130)])
product = st.matmul(a.astype(ml_dtypes.bfloat16), b.astype(ml_dtypes.bfloat16), out_dtype="float32")
assert np.array_equal(product, a @ b)

with tempfile.TemporaryDirectory() as elsewhere:

    def slantile(*arguments):
        command = [Path(sys.executable).with_name("slantile"), *arguments]
        variables = os.environ | {"SLANTILE_CACHE_DIR": elsewhere}
        return subprocess.check_output(command, cwd=elsewhere, env=variables, text=True)

    blas = Path(slantile("info", "--blas-path").strip())
    assert blas.parent == package
    assert ctypes.CDLL(blas).cblas_sgemm
    report = json.loads(slantile("bench", "--shape", "64x256x256", "--rounds", "1", "--json"))
    model = Path(__file__).resolve().parents[1] / "python/fixtures/0.2.0/w4a8"
    assert json.loads(slantile("generate", model, "Line", "--tokens", "3", "--json"))["tokens"] > 0

(row,) = report["suites"]["matmul"]["rows"]
assert row["contenders"] and all(each["right"] for each in row["contenders"])
print(f"slantile {st.__version__} works from {package}")
