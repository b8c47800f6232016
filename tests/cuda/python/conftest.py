"""The CUDA back end through Python, on a GPU or the emulator. docs/cuda.md has the commands."""

import emulator
import pytest
import torch


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a real GPU, and is too much for a sanitizer")
    config.addinivalue_line("markers", "hopper: runs the Hopper kernels")
    if not emulator.CORE and not torch.cuda.is_available():
        raise pytest.UsageError("there is no GPU; `make test-cuda` emulates one for these tests")


@pytest.fixture(autouse=True)
def _fresh_settings(request, monkeypatch, tmp_path):
    if emulator.CORE and request.node.get_closest_marker("gpu"):
        pytest.skip("needs a GPU")
    monkeypatch.setenv("SLANTILE_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("SLANTILE_AUTOTUNE", raising=False)
    torch.manual_seed(0)
