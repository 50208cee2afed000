# Tests on other compilers, processors and Pythons. Not part of `make test`.
# On Debian: apt-get install clang g++-aarch64-linux-gnu qemu-user
ARM_CXX ?= aarch64-linux-gnu-g++
ARM_SOURCES := tests/arm/server.cpp $(filter-out %/bindings.cpp,$(wildcard csrc/cpu/*.cpp))

PYTHONS ?= python3.12 python3.13 python3.14

.PHONY: arm clang pythons

# All the tests on each other Python that is declared.
pythons:
	for python in $(PYTHONS); do \
		$(MAKE) --no-print-directory PYTHON=$$python VENV=build/$$(basename $$python) unit || exit; \
	done

build/arm/server: $(ARM_SOURCES) $(wildcard csrc/cpu/*.h csrc/shared/*.h)
	mkdir -p $(@D)
	$(ARM_CXX) -std=c++17 -O3 -Wall -Wextra -Werror -ffp-contract=off -fno-math-errno -Icsrc \
		-DFASTSDE_ISA=baseline -DFASTSDE_VECTOR_BYTES=16 -static -pthread $(ARM_SOURCES) -o $@

arm: install build/arm/server
	$(PYTEST) tests -m engine --emulated-engine='qemu-aarch64 build/arm/server'

clang: install
	$(CONFIGURE) -B build/clang -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_BUILD_TYPE=Release > /dev/null
	$(BIN)/cmake --build build/clang --target _cpu --parallel 2
	$(PYTEST) tests -m 'engine or threads' --engine=build/clang
