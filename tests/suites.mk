# The Makefile's test targets. docs/testing.md describes each suite.

FUZZ_SECONDS ?= $(if $(SLANTILE_TEST_FULL),60,600)
export GTEST_BRIEF := 1
pytest := PYTHONPATH=$(CURDIR)/python $(VENV)/bin/python -m pytest -q
# $(call scale,SHORT,FULL) sets how many seeded cases the C++ tests draw.
scale = SLANTILE_TEST_SCALE=$(or $(SLANTILE_TEST_SCALE),$(if $(SLANTILE_TEST_FULL),$(2),$(1)))

# Make starts jobs in the order of these lists, so the longest come first.
suites := test-python test-native test-wheel test-sanitizers test-threads
full_suites := test-clang test-sdist test-git fuzz
ifeq ($(shell uname -sm),Linux x86_64)
suites += test-aarch64 test-cuda-build test-isa-emulator
suites += test-qemu test-symbols
full_suites += test-cuda-emulator test-cuda-python test-bochs
else
suites += skip-emulators
endif
.PHONY: check check-native check-python test test-full test-cuda test-gpu test-oldest $(suites) $(full_suites)

check: check-python check-native
test: $(suites)
test-full: export SLANTILE_TEST_FULL = 1
test-full: $(suites) $(full_suites)
test-cuda: test-cuda-emulator test-cuda-python test-cuda-build

CHECK_PYTHON ?= $(patsubst %,tests/python/test_%.py,arrays dot masked matmul quant same_bits stubs \
  torch_tensors accelerate)

check-native: release
	$(call scale,0.25,1) ctest --preset release

check-python: release $(packages)
	$(pytest) $(CHECK_PYTHON)

test-native: release
	$(call scale,1,5) ctest --preset release

test-python: release $(packages)
	$(pytest)

# Each lower bound in pyproject.toml becomes an exact version.
test-oldest: release
	$(PYTHON) -m venv build/oldest
	grep -oE '"[a-z][a-z0-9_-]*>=[0-9.]+' pyproject.toml | tr -d '"' | sed 's/>=/==/' > build/oldest/pins
	build/oldest/bin/python -m pip $(pip_install) 'pip>=26.3'
	build/oldest/bin/python -m pip $(pip_install) -c build/oldest/pins --only-deps '.[torch,models,serve,mpi,plot]'
	build/oldest/bin/python -m pip $(pip_install) -c build/oldest/pins --group test
	PYTHONPATH=$(CURDIR)/python build/oldest/bin/python -m pytest -q $(OLDEST_TESTS)

test-sanitizers: sanitize
	$(call scale,0.25,0.99) ctest --preset sanitize

test-clang: $(build_tools)
	$(call with,clang++,$(call configure,clang) && $(call build,clang) && ctest --preset clang)

test-threads: $(build_tools)
	$(call with,clang++,$(call configure,threads) && $(call build,threads) && \
	  tests/threads/check.sh build/threads/tests/threads/slantile_many_callers)

fuzz: $(build_tools)
	$(call with,clang++,$(call configure,fuzz) && $(call build,fuzz) && \
	  tests/fuzz/run.sh build/fuzz $(FUZZ_SECONDS))

test-wheel: release
	$(MAKE) .venv/installed
	.venv/bin/python -I tests/package/main_job.py

test-sdist: source = build/dist/*.tar.gz
test-git: source = git+file://$(CURDIR)
test-sdist test-git: test-wheel
	$(PYTHON) -m venv --clear build/$@
	$(packaging) build/$@/bin/pip $(pip_install) $(source)
	build/$@/bin/python -I tests/package/main_job.py

test-symbols: static
	tests/check_symbols.sh build/release

test-qemu: static
	$(call with,qemu-x86_64,$(call scale,0.1,0.99) tests/emulators/qemu/run.sh x86_64 build/release)

test-aarch64: $(build_tools)
	$(call with,aarch64-linux-gnu-g++ qemu-aarch64,$(call configure,aarch64) && $(call build,aarch64) && \
	  $(call scale,0.1,0.99) tests/emulators/qemu/run.sh aarch64 build/aarch64)

test-bochs: static
	$(call with,bochs-bin cpio lz4 zstd apt-get,$(call scale,0.1,0.99) tests/emulators/bochs/run.sh build/release)

test-isa-emulator: release $(packages)
	$(PYTHON) tests/emulators/isa/check_code.py build/release
	$(call build,release,slantile_isa_emulator_tests slantile_isa_emulator_core)
	$(call scale,0.2,3) SLANTILE_TEST_ISAS=avx_vnni,avx512_bf16,amx \
	  build/release/tests/emulators/isa/slantile_isa_emulator_tests
	SLANTILE_EMULATOR_CORE=$(CURDIR)/build/release/tests/emulators/isa/_core.so $(pytest) tests/emulators/isa

test-cuda-emulator: sanitize
	$(call build,sanitize,slantile_cuda_emulator_tests)
	$(call scale,0.1,1) build/sanitize/tests/cuda/slantile_cuda_emulator_tests

# Three ranks on the CUDA emulator take minutes.
test-cuda-python: release $(packages)
	$(call build,release,slantile_cuda_emulator_core)
	SLANTILE_EMULATOR_CORE=$(CURDIR)/build/release/tests/cuda/_core.so $(pytest) -rfE tests/cuda/python \
	  $(if $(SLANTILE_TEST_FULL),,--ignore tests/cuda/python/test_cuda_dist.py)

test-cuda-build: release
	$(call with,nvcc,$(call configure,nvcc) && \
	  $(call build,nvcc) && build/nvcc/tests/cuda/slantile_cuda_probe && \
	  build/nvcc/tests/cuda/slantile_cuda_runtime_tests)

# This target installs nothing: $(PYTHON) must have the packages.
test-gpu:
	$(PYTHON) tests/cuda/run_on_gpu.py $(STAGES) \
	  $(if $(REPORT),--report $(REPORT)) $(if $(DEADLINE),--seconds $(DEADLINE))

skip-emulators:
	@echo "SKIPPED the emulators and the CUDA build: they need an x86-64 Linux host"

# Make starts every job that is ready before it returns to one that was waiting. These jobs wait for
# the release build too, so that pytest, the longest job, does not start last.
ifneq ($(filter test test-full,$(MAKECMDGOALS)),)
sanitize test-threads test-aarch64 test-clang fuzz: | release
lint-tidy: | static
endif
