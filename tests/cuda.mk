.PHONY: cuda-matrix cycles gpu gpu-rehearsal

# `make test` runs a seeded few of these.
cuda-matrix: install
	$(PYTEST) -n auto --dist worksteal tests -m matrix --whole-matrix

cycles: install
	$(BIN)/python -m bench.gpu.cycles

# With no `install`: a GPU machine has its own torch, and perhaps no network.
gpu:
	$(PYTHON) bench/gpu/run.py $(if $(WHEELS),--wheels $(WHEELS))

gpu-rehearsal: install
	$(BIN)/python bench/gpu/run.py --rehearse
