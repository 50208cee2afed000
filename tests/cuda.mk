.PHONY: shim-build cuda-checks cuda-asan cuda-tsan gpu gpu-rehearsal

SHIM_TESTS = tests/test_parity_operations.py tests/test_parity_models.py tests/test_cuda_engine.py \
	tests/jump/test_block.py
SHIM_SELECTION = test_cuda_engine.py or \
	(cuda-shim and (test_parity_operations.py or test_parity_models.py or test_block.py))

# Ahead of time. A test that finds its build missing makes it.
shim-build: $(VENV)/.tools
	$(BACKGROUND) $(BIN)/python tests/shim/build.py

cuda-checks: cuda-asan cuda-tsan

cuda-asan: install
	$(call preload,asan) ASAN_OPTIONS=detect_leaks=0 \
		$(PYTEST) --capture=sys $(SHIM_TESTS) -k '$(SHIM_SELECTION)'

# One thread, because TSan cannot see how torch's own threads synchronise.
cuda-tsan: install
	$(call preload,tsan) TSAN_OPTIONS=halt_on_error=1 OMP_NUM_THREADS=1 \
		$(PYTEST) --capture=sys $(SHIM_TESTS) -k '$(SHIM_SELECTION)'

# With no `install`: a GPU machine has its own torch, and perhaps no network.
gpu:
	$(PYTHON) bench/gpu/run.py $(if $(WHEELS),--wheels $(WHEELS))

gpu-rehearsal: install
	$(BIN)/python bench/gpu/run.py --rehearse
