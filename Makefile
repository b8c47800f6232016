# make run        install into .venv and run a short benchmark
# make check      rebuild, then run the tests that catch most mistakes
# make test       every suite, with short runs on the emulators
# make test-full  every suite at a larger scale, and also Bochs, the CUDA emulator, clang and fuzzing
# make test-gpu   the CUDA back end on a GPU (docs/cuda.md)
# make lint       clang-format, clang-tidy, ruff and mypy
# make fuzz       libFuzzer on the tuning cache and on the C ABI
# make dist       an sdist, and a wheel built from it, in build/dist
# CMakePresets.json holds the build configurations, and tests/suites.mk the test targets.

PYTHON ?= python3
JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
VENV ?= build/venv

export PATH := $(abspath $(VENV))/bin:$(PATH)
# Without its bytecode, every test process would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE
MAKEFLAGS += --no-print-directory

# The suites run side by side, so PyTorch's idle OpenMP workers must sleep rather than spin.
ifneq ($(filter check test test-full lint,$(MAKECMDGOALS)),)
ifeq ($(filter clean run,$(MAKECMDGOALS)),)
MAKEFLAGS += -j$(JOBS) --output-sync=target
export OMP_WAIT_POLICY := passive
endif
endif

# ccache shares objects between presets, the wheel and other checkouts, by their relative paths.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
export CCACHE_BASEDIR ?= $(CURDIR)
endif

missing = $(strip $(foreach tool,$(1),$(if $(shell command -v $(tool)),,$(tool))))
# $(call with,TOOLS,COMMAND) runs the command. If a tool is missing it skips it, or fails in CI.
with = $(if $(call missing,$(1)),@echo "SKIPPED $@: it needs $(call missing,$(1))"; test "$(CI)" != true,$(2))
# $(call configure,PRESET[,OPTIONS]) and $(call build,PRESET[,TARGETS]). Jobs take turns in a folder.
configure = cmake --preset $(1) --log-level=WARNING $(2) >/dev/null
build = flock build/$(1) cmake --build --preset $(1) -j$(JOBS) $(if $(2),--target $(2))

pip_install := install --quiet --disable-pip-version-check
python := -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python

.PHONY: run dist clean release static sanitize lint lint-format lint-python lint-tidy

run: .venv/installed
	.venv/bin/slantile bench
	.venv/bin/slantile bench model --model random-135m --seconds 1

dist: build/dist/built

clean:
	rm -rf build .venv python/slantile/*.so python/slantile/_core.pyi

# ---- Python environments. Nothing is installed into a VENV that the caller names.

build_tools := $(if $(filter build/venv,$(VENV)),build/venv/can-build)
is_full := $(or $(SLANTILE_TEST_FULL),$(filter test-full,$(MAKECMDGOALS)))
packages := $(if $(build_tools),build/venv/installed$(if $(is_full),-full))

# There are two steps, so that compiling need not wait for PyTorch.
build/venv/can-build: pyproject.toml
	$(PYTHON) -m venv build/venv
	build/venv/bin/pip $(pip_install) 'pip>=26.3'
	build/venv/bin/pip $(pip_install) --group build $(call missing,cmake ninja)
	touch $@

build/venv/installed: build/venv/can-build
	build/venv/bin/pip $(pip_install) --no-compile --only-deps '.[torch,models,mpi,plot,serve]'
	build/venv/bin/pip $(pip_install) --no-compile --group test --group lint
	touch $@

build/venv/installed-full: build/venv/installed
	build/venv/bin/pip $(pip_install) --no-compile --group lm-eval
	touch $@

# ---- Builds

release: $(build_tools)
	$(call configure,release,$(python))
	$(call build,release)

static: release
	$(call build,release,slantile_tests_static)

sanitize: $(build_tools)
	$(call configure,sanitize)
	$(call build,sanitize)

# With these folders and this compiler name, ccache finds the objects of the release preset.
packaging := TMPDIR="$(CURDIR)/build/tmp" SKBUILD_BUILD_DIR=build/wheel CXX="$${CXX:-c++}" \
  SKBUILD_CMAKE_DEFINE=SLANTILE_WERROR=$(or $(CI),OFF)

build/dist/built: pyproject.toml CMakeLists.txt README.md $(shell find cmake include src python \
  third_party -type f -not -name '*.py[ci]' -not -name '*.so')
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

# ---- Lint

code = $(shell find include src python tests bench examples -name '*.[ch]pp' -o -name '*.[ch]' -o -name '*.cu')

lint: lint-format lint-python lint-tidy

lint-format:
	$(call with,clang-format,@clang-format --dry-run --Werror $(code))

# mypy reads the stub that the release build generates.
lint-python: release $(packages)
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy

lint-tidy: $(build_tools)
	$(call with,clang-tidy mpicc aarch64-linux-gnu-g++,@$(call configure,tidy,$(python)) && \
	  JOBS=$(JOBS) .ci/tidy $(code))

include tests/suites.mk
