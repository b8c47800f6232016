# make run        install into .venv and run a short benchmark
# make test       all suites; the slow ones run a seeded subset
# make test-full  all suites at larger scales, and also clang and AArch64
# make test-gpu   the CUDA back end on a GPU, offline, into one report (docs/cuda.md)
# make lint       formatters, linters and the type checker
# docs/testing.md describes the suites and these settings.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
# The tests' Python environment. Any other than this one is used as it is.
VENV ?= build/venv

NATIVE_SCALE ?= 1
SANITIZER_SCALE ?= 0.25
TWIN_SCALE ?= 0.1
QEMU_SCALE ?= 0.1
BOCHS_SCALE ?= 0.1

export PATH := $(abspath $(VENV))/bin:$(PATH)
MAKEFLAGS += --no-print-directory

.PHONY: run test test-full lint clean configure release static \
  test-native test-python test-sanitizers test-symbols test-nehalem test-haswell test-bochs \
  test-cuda test-cuda-build test-cuda-twin test-cuda-python test-gpu \
  test-clang test-aarch64 lint-format lint-python lint-tidy

run: .venv/installed
	.venv/bin/slantile bench

# Most suites use one core, so they run side by side, and their idle workers must not spin.
side_by_side = OMP_WAIT_POLICY=passive $(MAKE) -j$(JOBS) --output-sync=target

test: test-native
ifeq ($(shell uname -sm),Linux x86_64)
	$(side_by_side) test-python test-bochs test-sanitizers test-symbols test-nehalem test-haswell
	$(MAKE) test-cuda
else
	$(side_by_side) test-python test-sanitizers
	@echo "SKIPPED the emulated x86-64 runs and the CUDA twin: they need an x86-64 Linux host"
endif

test-full:
	$(MAKE) test NATIVE_SCALE=5 SANITIZER_SCALE=0.99 TWIN_SCALE=1 QEMU_SCALE=0.99 BOCHS_SCALE=0.99
	$(MAKE) test-clang test-aarch64

lint: lint-format lint-python lint-tidy

clean:
	rm -rf build .venv python/slantile/*.so

# ---- Environments

# Where CMake and Ninja are missing, pip brings them for the build.
.venv/installed: pyproject.toml CMakeLists.txt $(shell find include src python -type f -not -name '*.pyc' -not -name '*.so')
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --disable-pip-version-check .
	touch $@

# Everything that pyproject.toml can ask for. The tests import the package from python/.
define list_requirements
import tomllib
file = tomllib.load(open("pyproject.toml", "rb"))
project = file["project"]
extras = sum(project["optional-dependencies"].values(), [])
for name in file["build-system"]["requires"] + project["dependencies"] + extras:
    if not name.startswith("slantile["):
        print(name)
endef
export list_requirements

build/venv/installed: pyproject.toml
	$(PYTHON) -m venv build/venv
	build/venv/bin/python -c "$$list_requirements" > build/venv/requirements.txt
	build/venv/bin/pip install --quiet --disable-pip-version-check --no-compile \
	  -r build/venv/requirements.txt $(call missing,cmake ninja)
	touch $@

# Only the headers are needed, so the package comes without its dependencies.
CUTLASS ?= build/cutlass
build/cutlass:
	$(PYTHON) -m pip install --quiet --disable-pip-version-check --no-deps --no-compile --upgrade \
	  --target build/nvidia-cutlass $(shell grep -o 'nvidia-cutlass==[0-9.]*' pyproject.toml)
	mv build/nvidia-cutlass/cutlass_library/source/include $@
	rm -rf build/nvidia-cutlass

environment := $(if $(filter build/venv,$(VENV)),build/venv/installed)

# ---- Optional tools

googletest := $(shell echo | $(CXX) -x c++ -include gtest/gtest.h -E - >/dev/null 2>&1 && echo ON || echo OFF)
is_present = $(if $(filter googletest,$(1)),$(filter ON,$(googletest)),$(shell command -v $(1) 2>/dev/null))
missing = $(strip $(foreach tool,$(1),$(if $(call is_present,$(tool)),,$(tool))))

# $(call with,TOOLS,COMMAND) runs the command. Without the tools it is skipped, or fails in CI.
with = $(if $(call missing,$(1)),@echo "SKIPPED $@: it needs $(call missing,$(1))"; test "$(CI)" != true,$(2))

# ---- Builds. The C++ tests, the emulated runs, the extension and clang-tidy share build/release.

# $(call cmake,NAME,OPTIONS) configures build/NAME.
cmake = cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DSLANTILE_TESTS=$(googletest) \
  -DSLANTILE_CUDA=OFF -DSLANTILE_WERROR=$(if $(filter true,$(CI)),ON,OFF) $(2)
ninja = cmake --build build/$(1) -j$(JOBS) $(if $(2),--target $(2))

# With nvcc it also compiles the CUDA kernels on request, but leaves them out of the library.
nvcc := $(call is_present,nvcc)
cuda_check := $(if $(nvcc),-DSLANTILE_CUDA=CHECK -DSLANTILE_CUTLASS_DIR=$(abspath $(CUTLASS)))

configure: $(environment) $(if $(nvcc),$(CUTLASS))
	$(call cmake,release,$(cuda_check) -DSLANTILE_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python \
	  -DSLANTILE_EXAMPLES=ON -DSLANTILE_BENCH=ON)

release: configure
	$(call ninja,release)

static: release
	$(call with,googletest,$(call ninja,release,slantile_tests_static))

# ---- Suites

tests := tests/cpp/slantile_tests
brief := --gtest_brief=1
# Child processes would leave a user-mode emulator.
emulated := $(tests)_static $(brief) --gtest_filter=-*Process*

test-native: release
	$(call with,googletest,SLANTILE_TEST_SCALE=$(NATIVE_SCALE) GTEST_BRIEF=1 \
	  ctest --test-dir build/release --verbose --no-tests=error)

test-python: release
	PYTHONPATH=$(CURDIR)/python $(VENV)/bin/python -m pytest -q

sanitize := -DSLANTILE_SANITIZE=address,undefined -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-Og -g1"
test-sanitizers: $(environment)
	$(call with,googletest,$(call cmake,sanitize,$(sanitize)) && $(call ninja,sanitize) && \
	  SLANTILE_TEST_SCALE=$(SANITIZER_SCALE) build/sanitize/$(tests) $(brief))

test-cuda: test-cuda-build test-cuda-twin test-cuda-python

test-cuda-build: configure
	$(call with,googletest nvcc,$(call ninja,release,slantile_cuda_probe) && \
	  build/release/tests/cuda/slantile_cuda_probe)

test-cuda-twin: $(environment)
	$(call with,googletest,$(call cmake,sanitize,$(sanitize)) && \
	  $(call ninja,sanitize,slantile_twin_tests) && seq 0 $$(($(JOBS) - 1)) | \
	  xargs -P$(JOBS) -I{} env GTEST_TOTAL_SHARDS=$(JOBS) GTEST_SHARD_INDEX={} \
	  SLANTILE_TEST_SCALE=$(TWIN_SCALE) build/sanitize/tests/cuda/slantile_twin_tests $(brief))

test-cuda-python: configure
	$(call with,googletest,$(call ninja,release,slantile_twin_core) && \
	  SLANTILE_TWIN_CORE=$(CURDIR)/build/release/tests/cuda/_core.so PYTHONPATH=$(CURDIR)/python \
	  $(VENV)/bin/python -m pytest -q -rfE tests/cuda/python)

# It installs nothing: $(PYTHON) has the packages, and $(CUTLASS) the headers.
test-gpu:
	SLANTILE_CUTLASS_DIR=$(abspath $(wildcard $(CUTLASS))) $(PYTHON) tests/cuda/run_on_gpu.py \
	  $(if $(REPORT),--report $(REPORT))

test-symbols: static
	$(call with,googletest,tests/emulated/check_symbols.sh build/release)

# qemu would warn of each system-level feature that it lacks, for each thread.
quietly := ,check=off
# $(call qemu,CPU,ISA). Naming the set makes it an error if the CPU turns out to lack it.
qemu = $(call with,googletest qemu-x86_64,SLANTILE_TEST_SCALE=$(QEMU_SCALE) SLANTILE_TEST_ISAS=$(2) \
  OMP_WAIT_POLICY=passive qemu-x86_64 -cpu $(1)$(quietly) build/release/$(emulated))

test-nehalem: static
	$(call qemu,Nehalem,portable)

test-haswell: static
	$(call qemu,Haswell,avx2)

BOCHS_ISAS ?= avx512,avx512_vnni
test-bochs: static
	$(call with,googletest bochs-bin cpio lz4 apt-get,SLANTILE_TEST_SCALE=$(BOCHS_SCALE) \
	  SLANTILE_TEST_ISAS=$(BOCHS_ISAS) OMP_WAIT_POLICY=passive \
	  $(PYTHON) tests/emulated/bochs.py --timeout 3600 build/release/$(emulated))

test-clang: $(environment)
	$(call with,googletest clang++,$(call cmake,clang,-DCMAKE_CXX_COMPILER=clang++) && \
	  $(call ninja,clang) && build/clang/$(tests) $(brief))

aarch64 := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DSLANTILE_GTEST_SOURCE=/usr/src/googletest/googletest
test-aarch64: $(environment)
	$(call with,googletest aarch64-linux-gnu-g++ qemu-aarch64,$(call cmake,aarch64,$(aarch64)) && \
	  $(call ninja,aarch64,slantile_tests_static) && SLANTILE_TEST_SCALE=0.25 \
	  OMP_WAIT_POLICY=passive qemu-aarch64 build/aarch64/$(emulated))

# ---- Lint

code := $(shell find $(wildcard include src python tests bench examples) \
  -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')

lint-format:
	$(call with,clang-format,@clang-format --dry-run --Werror $(code))

lint-python: $(environment)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

# The twin compiles the other kernels as C++, which clang-tidy can read.
nvcc_only := %/hopper.cu %/runtime.cu %/layouts_check.cu
lint-tidy: configure
	$(call with,googletest clang-tidy,@printf '%s\n' $(filter-out $(nvcc_only),$(filter %.cpp %.cu,$(code))) | \
	  xargs -P$(JOBS) -n1 clang-tidy --quiet -p build/release --extra-arg=-fno-caret-diagnostics)
