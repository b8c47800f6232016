"""C and C++ programs outside the checkout, built against what `cmake --install` leaves."""

import re
import shutil

import native
import pytest
import ranks

import slantile as st

EXAMPLES = native.ROOT / "examples"
PROJECT = """
cmake_minimum_required(VERSION 3.20)
project(user LANGUAGES {language})
find_package(slantile {version} REQUIRED)
add_executable(user {source})
target_link_libraries(user PRIVATE slantile::slantile)
"""
ANSWER = "8 32\n8 50\n"


@pytest.mark.parametrize("source", ["linear_layer.c", "linear_layer.cpp"])
def test_pkg_config(source, tmp_path):
    program = native.build_with_pkg_config(EXAMPLES / source, tmp_path / "user")
    assert native.run(program, **native.variables()).stdout.endswith(ANSWER)
    version = native.run("pkg-config", "--modversion", "slantile", **native.variables()).stdout
    assert version.strip() == st.__version__


@pytest.mark.parametrize(
    ("source", "language", "version"),
    [("linear_layer.c", "C", "0.2"), ("linear_layer.cpp", "CXX", st.__version__)],
)
def test_find_package(source, language, version, tmp_path):
    shutil.copy(EXAMPLES / source, tmp_path)
    project = PROJECT.format(language=language, version=version, source=source)
    (tmp_path / "CMakeLists.txt").write_text(project)
    prefix = native.variables()["CMAKE_PREFIX_PATH"]
    native.run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path)
    native.run("cmake", "--build", "build", cwd=tmp_path, MAKEFLAGS=None)
    assert native.run(tmp_path / "build/user").stdout.endswith(ANSWER)


def test_mpi_from_c(tmp_path):
    ranks.require("mpi")
    program = native.build_with_pkg_config(EXAMPLES / "mpi_sum.c", tmp_path / "user", mpi=True)
    process = ranks.run([*ranks.mpirun(3), program], **native.variables())
    assert process.stdout.count(": 0 wrong sums") == 3


def test_the_library_exports_its_headers_and_nothing_else():
    exported = native.exported_by(native.library_folder() / "libslantile.so")
    header = "".join(
        (native.ROOT / "include/slantile" / name).read_text()
        for name in ("slantile.h", "decoder.h")
    )
    declared = set(re.findall(r"^(?!typedef)\w[\w *]* (slantile_\w+)\(", header, re.MULTILINE))
    assert {name for name in exported if not name.startswith("_Z")} == declared
    assert not [name for name in exported if re.search("8slantile(3cpu|3ops|6tuning|4capi)", name)]


def test_cpp_errors_cross_the_library_boundary(tmp_path):
    source = tmp_path / "user.cpp"
    source.write_text("""
        #include <slantile/slantile.hpp>
        int main() try {
          slantile::dist::Group group(nullptr);
          return 1;
        } catch (const slantile::Error& error) {
          return error.kind() == slantile::Error::Kind::value ? 0 : 2;
        }
    """)
    native.run(native.build_with_pkg_config(source, tmp_path / "user"), **native.variables())
