# The tests at the lowest versions that pyproject.toml allows. Not part of `make test`.
# TORCH=torch==2.13.0 takes the place of torch's floor, whose wheel is several GB.
FLOORS := $(abspath build/floors)

.PHONY: floors

# The environment is made again when the versions change.
floors:
	mkdir -p build
	$(PYTHON) tests/floors.py $(if $(filter file,$(origin TORCH)),,'$(TORCH)') > $(FLOORS).txt
	cmp -s $(FLOORS).txt $(FLOORS)/versions.txt || rm -rf $(FLOORS)
	mkdir -p $(FLOORS) && cp $(FLOORS).txt $(FLOORS)/versions.txt
	PIP_CONSTRAINT=$(FLOORS).txt $(MAKE) --no-print-directory VENV=$(FLOORS) TORCH=torch unit
