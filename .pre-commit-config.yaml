# The tools in .venv, from `make install`, so that their versions are the ones that CI uses.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: mypy
        name: mypy
        entry: .venv/bin/mypy
        language: system
        files: ^(fastsde|kernels)/.*\.py$
        pass_filenames: false
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(cpp|h|cu|cuh)$
