# make run        install into .venv and run a short benchmark
# make test       all suites; the slow ones run a seeded subset
# make test-full  all suites at larger scales, and also clang and Bochs 3
# make test-gpu   the CUDA back end on a GPU, offline, into one report (docs/cuda.md)
# make dist       an sdist, and a wheel built from it, in build/dist
# make fuzz       libFuzzer on the tuning cache and on the C ABI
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
MODEL_SCALE ?= 0.2
FUZZ_SECONDS ?= 600

export PATH := $(abspath $(VENV))/bin:$(PATH)
MAKEFLAGS += --no-print-directory

# These goals share one pool of jobs, so `make test lint` keeps every core busy until it ends. Most
# suites use one core, and their idle workers must not spin.
ifneq ($(filter test test-full lint,$(MAKECMDGOALS)),)
ifeq ($(filter clean run,$(MAKECMDGOALS)),)
MAKEFLAGS += -j$(JOBS) --output-sync=target
export OMP_WAIT_POLICY := passive
endif
endif

# With ccache, builds that have the same flags compile the library once between them. Each lies two
# folders below its sources, and those below this one, so that their relative paths agree.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
endif

.PHONY: run dist test test-full lint fuzz clean configure release static sanitized \
  test-native test-python test-sanitizers test-threads test-wheel test-sdist test-git \
  test-symbols test-nehalem test-haswell test-bochs test-bochs3 test-model \
  test-cuda test-cuda-build test-cuda-twin test-cuda-python test-gpu \
  test-clang test-aarch64 lint-format lint-python lint-tidy lint-aarch64

run: .venv/installed
	.venv/bin/slantile bench

# Jobs start in this order, so the longest come first.
test: test-python test-native test-wheel test-sanitizers test-threads
ifeq ($(shell uname -sm),Linux x86_64)
# Where the processor has the sets that Bochs emulates, test-native has run them.
test: test-aarch64 $(if $(shell grep -m1 -o avx512_vnni /proc/cpuinfo),,test-bochs)
test: test-cuda test-model test-nehalem test-haswell test-symbols
test-full: test-bochs test-bochs3
else
test:
	@echo "SKIPPED the emulated runs, the model and the CUDA twin: they need an x86-64 Linux host"
endif

test-full: NATIVE_SCALE = 5
test-full: TWIN_SCALE = 1
test-full: SANITIZER_SCALE = 0.99
test-full: QEMU_SCALE = 0.99
test-full: BOCHS_SCALE = 0.99
test-full: MODEL_SCALE = 3
test-full: FUZZ_SECONDS = 60
test-full: export SLANTILE_TEST_FULL = 1
test-full: test test-clang test-sdist test-git fuzz

lint: lint-format lint-python lint-tidy lint-aarch64

clean:
	rm -rf build .venv python/slantile/*.so

# ---- Environments

pip_install := install --quiet --disable-pip-version-check
werror := $(if $(filter true,$(CI)),ON,OFF)

# Where CMake and Ninja are missing, pip brings them for the build. The compiler has the name that
# CMake would give it, rather than Python's, or ccache would take it for another.
packaging := TMPDIR="$(CURDIR)/build/tmp" SKBUILD_BUILD_DIR=build/wheel \
  CXX="$${CXX:-c++}" SKBUILD_CMAKE_DEFINE=SLANTILE_WERROR=$(werror)
packaged := pyproject.toml CMakeLists.txt README.md \
  $(shell find cmake include src python third_party -type f -not -name '*.pyi' -not -name '*.pyc' -not -name '*.so')

dist: build/dist/built
build/dist/built: $(packaged)
	rm -rf build/dist
	mkdir -p build/tmp
	$(PYTHON) -m venv build/packager
	build/packager/bin/pip $(pip_install) build
	@echo "Compiling slantile, which takes a few minutes"
	$(packaging) build/packager/bin/python -m build --quiet --outdir build/dist
	touch $@

# The first pip command replaces an earlier build of the same version.
.venv/installed: build/dist/built
	$(PYTHON) -m venv .venv
	.venv/bin/pip $(pip_install) --force-reinstall --no-deps build/dist/*.whl
	.venv/bin/pip $(pip_install) build/dist/*.whl
	touch $@

# What pyproject.toml asks for: to build, or everything. The tests import the package from python/.
define list_requirements
import sys, tomllib
file = tomllib.load(open("pyproject.toml", "rb"))
project = file["project"]
to_run = sum(project["optional-dependencies"].values(), project["dependencies"])
for name in file["build-system"]["requires"] + (to_run if "all" in sys.argv else []):
    if not name.startswith("slantile["):
        print(name)
endef
export list_requirements

# Python compiles each of those modules when it is first imported. Were that not kept, every test process
# would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

# In two steps, so that compiling need not wait for PyTorch.
build/venv/can-build: pyproject.toml
	$(PYTHON) -m venv build/venv
	build/venv/bin/python -c "$$list_requirements" > build/venv/requirements.txt
	build/venv/bin/pip $(pip_install) -r build/venv/requirements.txt $(call missing,cmake ninja)
	touch $@

build/venv/installed: build/venv/can-build
	build/venv/bin/python -c "$$list_requirements" all > build/venv/requirements.txt
	build/venv/bin/pip $(pip_install) --no-compile -r build/venv/requirements.txt
	touch $@

# Only the headers are needed, so the package comes without its dependencies.
CUTLASS ?= build/cutlass
build/cutlass:
	$(PYTHON) -m pip $(pip_install) --no-deps --no-compile --upgrade \
	  --target build/nvidia-cutlass $(shell grep -o 'nvidia-cutlass==[0-9.]*' pyproject.toml)
	mv build/nvidia-cutlass/cutlass_library/source/include $@
	rm -rf build/nvidia-cutlass

environment := $(if $(filter build/venv,$(VENV)),build/venv/can-build)
packages := $(if $(environment),build/venv/installed)

# ---- Optional tools

googletest := $(shell echo | $(CXX) -x c++ -include gtest/gtest.h -E - >/dev/null 2>&1 && echo ON || echo OFF)
is_present = $(if $(filter googletest,$(1)),$(filter ON,$(googletest)),$(shell command -v $(1) 2>/dev/null))
missing = $(strip $(foreach tool,$(1),$(if $(call is_present,$(tool)),,$(tool))))

# $(call with,TOOLS,COMMAND) runs the command. Without the tools it is skipped, or fails in CI.
with = $(if $(call missing,$(1)),@echo "SKIPPED $@: it needs $(call missing,$(1))"; test "$(CI)" != true,$(2))

# ---- Builds. The C++ tests, the emulated runs and the extension share build/release.

# $(call cmake,NAME,OPTIONS) configures build/NAME.
cmake = cmake -S . -B build/$(1) -G Ninja --log-level=WARNING -DSLANTILE_TESTS=$(googletest) \
  -DSLANTILE_CUDA=OFF -DSLANTILE_WERROR=$(werror) -DSLANTILE_PCH=ON $(2)
# $(call ninja,NAME,TARGETS) builds there. Jobs that share the folder take turns.
ninja = $(if $(call is_present,flock),flock build/$(1)) cmake --build build/$(1) -j$(JOBS) $(if $(2),--target $(2))

# With nvcc it also compiles the CUDA kernels on request, but leaves them out of the library.
nvcc := $(call is_present,nvcc)
cuda_check := $(if $(nvcc),-DSLANTILE_CUDA=CHECK -DSLANTILE_CUTLASS_DIR=$(abspath $(CUTLASS)))

everything := -DSLANTILE_PYTHON=ON -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python \
  -DSLANTILE_EXAMPLES=ON -DSLANTILE_BENCH=ON

configure: $(environment) $(if $(nvcc),$(CUTLASS))
	$(call cmake,release,$(cuda_check) $(everything))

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

test-python: release $(packages)
	PYTHONPATH=$(CURDIR)/python $(VENV)/bin/python -m pytest -q

sanitize := -DSLANTILE_SANITIZE=address,undefined -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS="-Og -g1"
sanitized: $(environment)
	$(call with,googletest,$(call cmake,sanitize,$(sanitize)) && $(call ninja,sanitize,slantile_tests))

test-sanitizers: sanitized
	$(call with,googletest,SLANTILE_TEST_SCALE=$(SANITIZER_SCALE) build/sanitize/$(tests) $(brief))

instrumented := -DCMAKE_CXX_COMPILER=clang++ -DSLANTILE_TESTS=OFF -DCMAKE_BUILD_TYPE=None \
  -DCMAKE_CXX_FLAGS="-O1 -gline-tables-only"
test-threads: $(environment)
	$(call with,clang++,$(call cmake,threads,$(instrumented) -DSLANTILE_SANITIZE=thread) && \
	  $(call ninja,threads,slantile_many_callers) && \
	  tests/threads/check.sh build/threads/tests/threads/slantile_many_callers)

fuzzers := fuzz_plan_cache fuzz_c_arguments
fuzzing := $(instrumented) -DSLANTILE_FUZZ=ON -DSLANTILE_SANITIZE=address,undefined
fuzz: $(environment)
	$(call with,clang++,$(call cmake,fuzz,$(fuzzing)) && $(call ninja,fuzz,$(fuzzers)) && \
	  cd build/fuzz && for name in $(fuzzers); do mkdir -p corpus/$$name && \
	  ASAN_OPTIONS=allocator_may_return_null=1 tests/fuzz/$$name corpus/$$name -max_len=512 \
	  -verbosity=0 -print_final_stats=1 -max_total_time=$(FUZZ_SECONDS) || exit; done)

# Each installs into an environment with nothing else, and runs there.
main_job := -I tests/package/main_job.py
install_from = $(PYTHON) -m venv --clear build/$@ && \
  $(packaging) build/$@/bin/pip $(pip_install) $(1) && build/$@/bin/python $(main_job)

# The wheel is that of `make run`. It waits for the release build, to find its objects in ccache.
test-wheel: release
	$(MAKE) .venv/installed
	.venv/bin/python $(main_job)

test-sdist: test-wheel
	$(call install_from,build/dist/*.tar.gz)

test-git: test-wheel
	$(call with,git,$(call install_from,git+file://$(CURDIR)))

test-cuda: test-cuda-twin test-cuda-python test-cuda-build

test-cuda-build: static
	$(call with,googletest nvcc,$(call ninja,release,slantile_cuda_probe) && \
	  build/release/tests/cuda/slantile_cuda_probe)

test-cuda-twin: sanitized
	$(call with,googletest,$(call ninja,sanitize,slantile_cuda_emulator_tests) && seq 0 $$(($(JOBS) - 1)) | \
	  xargs -P$(JOBS) -I{} env GTEST_TOTAL_SHARDS=$(JOBS) GTEST_SHARD_INDEX={} \
	  SLANTILE_TEST_SCALE=$(TWIN_SCALE) build/sanitize/tests/cuda/slantile_cuda_emulator_tests $(brief))

test-cuda-python: release $(packages)
	$(call with,googletest,$(call ninja,release,slantile_cuda_emulator_core) && \
	  SLANTILE_EMULATOR_CORE=$(CURDIR)/build/release/tests/cuda/_core.so PYTHONPATH=$(CURDIR)/python \
	  $(VENV)/bin/python -m pytest -q -rfE tests/cuda/python)

# It installs nothing: $(PYTHON) has the packages, and $(CUTLASS) the headers.
test-gpu:
	SLANTILE_CUTLASS_DIR=$(abspath $(wildcard $(CUTLASS))) $(PYTHON) tests/cuda/run_on_gpu.py \
	  $(if $(REPORT),--report $(REPORT))

test-symbols: static
	$(call with,googletest,tests/check_symbols.sh build/release)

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
	  $(PYTHON) tests/emulators/bochs/bochs.py --timeout 3600 build/release/$(emulated))

# The guest cannot switch between threads that use AMX, so one thread does every worker's part.
bochs3 = SLANTILE_TEST_SCALE=0.1 SLANTILE_TEST_ISAS=$(2) OMP_THREAD_LIMIT=1 $(PYTHON) tests/emulators/bochs/bochs.py \
  --timeout 3600 --cpu $(1) build/release/$(emulated):Threads.*:TensorParallel.*$(3)
# Where Bochs 3.0's AMX is at odds with Intel's manual; docs/testing.md has the details.
amiss := :QuantMatmul.*:COperators.QuantisedLayer:FlatQuant.ValuesAroundTheSmallestNormal
test-bochs3: static
	$(call with,googletest bochs-bin cpio lz4 zstd apt-get,$(call bochs3,arrow_lake,avx_vnni) && \
	  $(call bochs3,sapphire_rapids,avx512_bf16) && $(call bochs3,sapphire_rapids,amx,$(amiss)))

modelled := avx_vnni,avx512_bf16,amx
test-model: release
	$(call with,googletest,$(PYTHON) tests/emulators/isa/check_code.py build/release && \
	  $(call ninja,release,slantile_isa_emulator_tests) && SLANTILE_TEST_SCALE=$(MODEL_SCALE) \
	  SLANTILE_TEST_ISAS=$(modelled) build/release/tests/emulators/isa/slantile_isa_emulator_tests $(brief))

test-clang: $(environment)
	$(call with,googletest clang++,$(call cmake,clang,-DCMAKE_CXX_COMPILER=clang++) && \
	  $(call ninja,clang) && build/clang/$(tests) $(brief))

aarch64 := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DSLANTILE_GTEST_SOURCE=/usr/src/googletest/googletest
aarch64 += -DCMAKE_BUILD_TYPE=None -DCMAKE_CXX_FLAGS=-O1 \
  -DCMAKE_PROJECT_INCLUDE=$(CURDIR)/tests/emulators/qemu/quick_build.cmake
test-aarch64: release
	$(call with,googletest aarch64-linux-gnu-g++ qemu-aarch64,$(call cmake,aarch64,$(aarch64)) && \
	  $(call ninja,aarch64,slantile_tests_static) && SLANTILE_TEST_SCALE=$(QEMU_SCALE) \
	  tests/emulators/qemu/aarch64.sh build/aarch64/$(tests)_static)

# ---- Lint

code := $(shell find $(wildcard include src python tests bench examples) \
  -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh')

lint-format:
	$(call with,clang-format,@clang-format --dry-run --Werror $(code))

lint-python: release $(packages)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

# The twin compiles the other kernels as C++, which clang-tidy can read.
nvcc_only := %/hopper.cu %/runtime.cu %/layouts_check.cu
aarch64_only := $(wildcard src/cpu/simd/arm/neon*.cpp)
# It cannot read g++'s precompiled headers, so it has a folder of its own, where nothing is built.
tidy := clang-tidy --quiet --extra-arg=-fno-caret-diagnostics
lint-tidy: $(environment)
	$(call with,googletest clang-tidy,$(call cmake,tidy,$(everything) -DSLANTILE_PCH=OFF) && \
	  printf '%s\n' $(filter-out $(nvcc_only) $(aarch64_only),$(filter %.cpp %.cu,$(code))) | \
	  xargs -P$(JOBS) -n1 $(tidy) -p build/tidy)
	$(call with,clang-tidy mpicc,$(tidy) $(filter %.c,$(code)) -- -std=c99 -Iinclude \
	  $(addprefix -isystem,$(shell mpicc --showme:incdirs 2>/dev/null)))

# With the files that have a branch for it. The cross compiler brings the headers.
lint-aarch64:
	$(call with,clang-tidy aarch64-linux-gnu-g++,$(tidy) $(aarch64_only) src/cpu/detect.cpp src/runtime/threads.cpp \
	  -- --target=aarch64-linux-gnu -march=armv8.2-a+dotprod+i8mm -std=c++20 -Iinclude -Isrc \
	  -Wall -Wextra -Wno-missing-field-initializers)

# ---- Order

# Make starts every job that is ready before it looks again at one that was waiting. So that the
# longest chain, to pytest, is not left for last, the others wait for its first links. clang-tidy
# can use any number of cores, and fills the end.
ifneq ($(filter test test-full,$(MAKECMDGOALS)),)
sanitized $(packages): | configure
test-threads test-clang fuzz lint-python: | release
lint-tidy: | static
endif
