PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
# Any release from 2.11 to 2.14 works. One that is already in the environment is kept.
TORCH ?= torch==2.13.0

CXX_SOURCES := $(shell find csrc tests -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')
BUILD_FILES := pyproject.toml setup.py CMakeLists.txt $(wildcard csrc/*/CMakeLists.txt)
CONFIGURE = $(BIN)/cmake -S . -DPython_EXECUTABLE=$(BIN)/python -DFASTSDE_WERROR=ON \
	-Dpybind11_DIR=$$($(BIN)/python -m pybind11 --cmakedir)

.PHONY: install demo bench test lint format unit sanitize

install: $(VENV)/.installed

$(VENV)/.installed: $(BUILD_FILES) $(filter csrc/%,$(CXX_SOURCES))
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -c 'import torch' 2>/dev/null || $(BIN)/pip install --quiet '$(TORCH)'
	CMAKE_ARGS="$(BUILD_OPTIONS) $$CMAKE_ARGS" $(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python examples/basic_motions.py

bench: install
	$(BIN)/pytest bench/ --benchmark-only

test: BUILD_OPTIONS = -DFASTSDE_WERROR=ON
test: lint unit sanitize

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
	$(BIN)/pytest -q -n auto

# Python itself is not instrumented, so the runtimes are preloaded and its leaks ignored.
sanitize: install
	$(CONFIGURE) -B build/sanitize -DFASTSDE_SANITIZE=ON > /dev/null
	$(BIN)/cmake --build build/sanitize --target _cpu --parallel 2
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0 $(BIN)/pytest -q --capture=sys -m engine --engine build/sanitize
