PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# Any release from 2.11 on will do. One that is already in the environment is kept.
TORCH ?= torch==2.13.0
# Where torch brings none. The simulator may lack instructions that a later one emits.
NVRTC ?= nvidia-cuda-nvrtc==13.0.*; sys_platform == 'linux'

CXX_SOURCES := $(shell find csrc kernels tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD_FILES := pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*/CMakeLists.txt)
CONFIGURE = $(BIN)/cmake -S . -DPython_EXECUTABLE=$(BIN)/python -DFASTSDE_WERROR=ON \
	-Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir)

# Python itself is not instrumented, so a sanitizer's runtime is preloaded and leaks are ignored.
preload = LD_PRELOAD="$$($(CXX) -print-file-name=lib$(1).so) $$($(CXX) -print-file-name=libstdc++.so)"

# Idle threads would otherwise spin on cores that other jobs want.
PYTEST = OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 $(BIN)/pytest -q

# The path of a solve on the CPU, from its arguments to its gradients.
CORE_TESTS = tests/solver/test_sdeint.py tests/capture/test_recording.py tests/schemes \
	tests/models tests/backends/test_parity_operations.py \
	-k 'not (triton or cuda)'

.PHONY: install demo bench performance test check docs lint format collect unit sanitize sanitize-build

install: $(VENV)/.installed

# All that the tests' native builds need, so that they can start before the rest is installed.
$(VENV)/.tools:
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet 'cmake>=3.24' 'pybind11>=2.13'
	touch $@

$(VENV)/.installed: $(BUILD_FILES) $(filter csrc/%,$(CXX_SOURCES)) | $(VENV)/.tools
	$(BIN)/python -c 'import torch' 2>/dev/null || $(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip show --quiet nvidia-cuda-nvrtc 2>/dev/null || $(BIN)/pip install --quiet "$(NVRTC)"
	$(BIN)/pip install --verbose --editable '.[dev]' > $(VENV)/install.log 2>&1 || \
		{ cat $(VENV)/install.log; exit 1; }
	touch $@

demo: install
	$(BIN)/python -m fastsde train BasicMotions --drop 0.5 --output demo.npz --plot demo.png

bench: install
	$(BIN)/pytest bench/test_speed.py --benchmark-only

performance: install
	$(BIN)/pip install --quiet jax diffrax
	mkdir -p build
	$(BIN)/pytest bench/test_speed.py bench/test_front_end.py bench/test_simulation.py bench/test_ordinary.py bench/test_own_times.py bench/test_memory.py --benchmark-only --full \
		--benchmark-json build/benchmarks.json
	$(BIN)/python -m bench.report build/benchmarks.json

# pip and mypy use one core, so the sanitized build takes the other, at a low priority. Then `unit`
# runs beside each of the other suites in turn.
test:
	$(MAKE) --no-print-directory --jobs 4 --output-sync=target BACKGROUND='nice -n 19' \
		lint docs collect sanitize-build triton-3.6-install
	$(MAKE) --no-print-directory --jobs 2 --output-sync=target unit triton-3.6 sanitize

check: lint
	$(PYTEST) -n auto --dist worksteal $(CORE_TESTS)

docs: install
	$(BIN)/mkdocs build

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_SOURCES)

# Compiles the tests and what they import to bytecode once, rather than in every process at once.
collect: install
	$(PYTEST) -q --collect-only

unit: install
	$(PYTEST) -n auto --dist worksteal --durations 10

sanitize-build: $(VENV)/.tools
	$(CONFIGURE) -B build/sanitize -DFASTSDE_SANITIZE=ON > /dev/null
	$(BACKGROUND) $(BIN)/cmake --build build/sanitize --target _cpu --parallel 3

sanitize: install sanitize-build
	$(call preload,asan) ASAN_OPTIONS=detect_leaks=0 \
		$(PYTEST) --capture=sys tests -m engine --engine=build/sanitize

include tests/cuda.mk tests/triton.mk tests/portability.mk tests/dist.mk tests/floors.mk
