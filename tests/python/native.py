"""The C and C++ libraries as `cmake --install` leaves them, and programs built against them."""

import atexit
import functools
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import environment

ROOT = Path(__file__).parents[2]
COMPILERS = {".c": ["cc", "-std=c99", "-pedantic"], ".cpp": ["c++", "-std=c++20"]}
WARNINGS = ["-Wall", "-Wextra", "-Wno-missing-field-initializers", "-Werror"]


def missing(reason):
    """Skips the test; in CI, fails it."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require(*tools):
    for tool in tools:
        if not shutil.which(tool):
            missing(f"needs {tool}")


def run(*command, cwd=None, stdin=subprocess.DEVNULL, check=True, **settings):
    """Runs a command. If it times out, its child processes are ended too."""
    with subprocess.Popen(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**settings),
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            out, errors = process.communicate(timeout=900)
        except BaseException:
            os.killpg(process.pid, signal.SIGTERM)
            raise
    assert not check or process.returncode == 0, f"{command}\n{out}{errors}"
    return subprocess.CompletedProcess(command, process.returncode, out, errors)


@functools.cache
def library_folder():
    """Installs once, and moves the result, so that nothing can depend on its prefix."""
    require("cmake", "pkg-config", "cc", "c++")
    builds = [ROOT / "build" / name for name in ("release", "dev")]
    built = [build for build in builds if (build / "src/capi/libslantile.so").exists()]
    if not built:
        missing("libslantile.so is not built in build/release or build/dev")
    folder = Path(tempfile.mkdtemp(prefix="slantile-installed-"))
    atexit.register(shutil.rmtree, folder)
    run("cmake", "--install", built[0], "--prefix", folder / "staged")
    return next((folder / "staged").rename(folder / "prefix").rglob("libslantile.so")).parent


def variables():
    libraries = library_folder()
    return {
        "CMAKE_PREFIX_PATH": libraries.parent,
        "PKG_CONFIG_PATH": libraries / "pkgconfig",
        "LD_LIBRARY_PATH": libraries,
    }


def build_with_pkg_config(source, program, mpi=False):
    compiler, *standard = COMPILERS[source.suffix]
    if mpi:
        compiler = {"cc": "mpicc", "c++": "mpicxx"}[compiler]
        standard.append("-DOMPI_SKIP_MPICXX")
        require(compiler)
    flags = run("pkg-config", "--cflags", "--libs", "slantile", **variables()).stdout
    run(compiler, *standard, *WARNINGS, source, *flags.split(), "-o", program)
    return program


def exported_by(library):
    require("nm")
    lines = run("nm", "--dynamic", "--defined-only", library).stdout.splitlines()
    return {line.split()[-1] for line in lines}
