PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# Any release from 2.11 to 2.14 works. One that is already in the environment is kept.
TORCH ?= torch==2.13.0

CXX_SOURCES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD_FILES := pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*/CMakeLists.txt)
CONFIGURE = $(BIN)/cmake -S . -DPython_EXECUTABLE=$(BIN)/python -DFASTSDE_WERROR=ON \
	-Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir)

# Python itself is not instrumented, so a sanitizer's runtime is preloaded and leaks are ignored.
preload = LD_PRELOAD="$$($(CXX) -print-file-name=lib$(1).so) $$($(CXX) -print-file-name=libstdc++.so)"

.PHONY: install demo bench performance test lint format unit sanitize

install: $(VENV)/.installed

$(VENV)/.installed: $(BUILD_FILES) $(filter csrc/%,$(CXX_SOURCES))
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c 'import torch' 2>/dev/null || $(BIN)/pip install --quiet '$(TORCH)'
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python -m fastsde train BasicMotions --drop 0.5 --output demo.npz --plot demo.png

bench: install
	$(BIN)/pytest bench/ --benchmark-only

performance: install
	$(BIN)/pip install --quiet jax diffrax
	mkdir -p build
	$(BIN)/pytest bench/ --benchmark-only --full --benchmark-json build/benchmarks.json
	$(BIN)/python -m bench.report build/benchmarks.json

# Most of these keep one core busy, so two run at a time.
test: lint
	$(MAKE) --no-print-directory --jobs 2 --output-sync=target unit sanitize cuda-checks triton-3.6

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_SOURCES)

format: install
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	$(BIN)/clang-format -i $(CXX_SOURCES)

unit: install
	OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n auto --durations 10

sanitize: install
	$(CONFIGURE) -B build/sanitize -DFASTSDE_SANITIZE=ON -DFASTSDE_CUDA=OFF > /dev/null
	$(BIN)/cmake --build build/sanitize --target _cpu --parallel 2
	$(call preload,asan) ASAN_OPTIONS=detect_leaks=0 OMP_WAIT_POLICY=passive \
		$(BIN)/pytest -q --capture=sys tests -m engine --engine=build/sanitize

include tests/cuda.mk tests/triton.mk
