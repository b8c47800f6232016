import os
import tempfile

import pytest
from hypothesis import HealthCheck, settings

# The library reads these once, and tests must not follow the user's settings.
for variable in ("SLANTILE_AUTOTUNE", "SLANTILE_NUM_THREADS"):
    os.environ.pop(variable, None)

import slantile as st  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Moves the tuning cache before collection, which already calls the library."""
    folder = tempfile.TemporaryDirectory(prefix="slantile-tests-")
    config.add_cleanup(folder.cleanup)
    os.environ["SLANTILE_CACHE_DIR"] = folder.name


def pytest_generate_tests(metafunc):
    if "isa" in metafunc.fixturenames:
        metafunc.parametrize("isa", st.info()["isas"], indirect=True)


@pytest.fixture(autouse=True)
def _restore_settings():
    before = st.info()
    yield
    st.set_isa(before["isa"])
    st.set_num_threads(before["threads"])


@pytest.fixture
def isa(request):
    """Runs a test once on each instruction set that this machine has."""
    st.set_isa(request.param)
    return request.param


@pytest.fixture
def hub(tmp_path_factory, monkeypatch):
    """A stand-in for the Hugging Face hub, so that nothing is sent to the real one."""
    from fake_hub import FakeHub

    return FakeHub(tmp_path_factory.mktemp("hub"), monkeypatch)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The folder of a small random model."""
    from tiny_models import build, save

    return save(build(), tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def finished(source, tmp_path_factory):
    """That model's checkpoint."""
    from tiny_models import quantize

    return quantize(source, tmp_path_factory.mktemp("finished") / "out")
