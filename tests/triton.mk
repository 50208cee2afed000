.PHONY: triton-3.6 triton-3.6-install

triton-3.6-install: install
	test -d build/triton-3.6/triton || \
		$(BIN)/pip install --quiet --no-deps --target build/triton-3.6 'triton==3.6.*'

# torch 2.11 brings triton 3.6. Its interpreter fails with NumPy 2.4, so it is only made to compile:
# one case of each kind.
triton-3.6: triton-3.6-install
	PYTHONPATH=$(abspath build/triton-3.6) $(PYTEST) \
		tests/kernels/triton/test_compile.py tests/kernels/triton/test_launch.py tests/kernels/triton/test_jump.py \
		-k 'not (workloads or many_stages or wide_layers or trials) or mujoco or 1024'
