# The files to publish, and a newcomer's first minutes with them. Not part of `make test`.
DIST_BIN := $(abspath build/dist-tools)/bin

.PHONY: dist dist-check git-check

build/dist-tools/.installed:
	$(PYTHON) -m venv $(@D)
	$(DIST_BIN)/pip install --quiet build auditwheel patchelf twine
	touch $@

# The wheel is built from the sdist, which shows that the sdist is whole.
dist: build/dist-tools/.installed
	rm -rf dist build/unrepaired
	$(DIST_BIN)/python -m build --outdir build/unrepaired
	PATH="$(DIST_BIN):$$PATH" auditwheel repair --strip --wheel-dir dist build/unrepaired/*.whl
	mv build/unrepaired/*.tar.gz dist
	$(DIST_BIN)/auditwheel show dist/*.whl
	$(DIST_BIN)/twine check --strict dist/*

# Checks the wheel that is in dist/. PATH holds the new environment alone, so there is no compiler.
dist-check:
	fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && wheel=$$(ls $(CURDIR)/dist/*.whl) && \
	$(PYTHON) -m venv "$$fresh" && cd "$$fresh" && unset PYTHONPATH && \
	( PATH="$$fresh/bin" && set -x && \
		pip install --quiet --no-compile --only-binary :all: '$(TORCH)' "$$wheel" && \
		fastsde doctor && \
		python -I $(CURDIR)/tests/installed.py && \
		pip install --quiet --no-compile --only-binary :all: "$$wheel[estimators]" && \
		fastsde train BasicMotions --drop 0.5 --output motions.npz )

# The same from a git URL, which holds only what is committed and builds the engine itself.
git-check:
	fresh=$$(mktemp -d) && trap 'rm -rf "$$fresh"' EXIT && \
	$(PYTHON) -m venv "$$fresh" && cd "$$fresh" && unset PYTHONPATH && set -x && \
	bin/pip install --quiet --no-compile '$(TORCH)' 'fastsde[estimators] @ git+file://localhost$(CURDIR)' && \
	( PATH="$$fresh/bin" && python -I $(CURDIR)/tests/installed.py && \
		fastsde train BasicMotions --drop 0.5 --output motions.npz )
