site_name: fastsde
site_dir: build/site
strict: true
theme: readthedocs
exclude_docs: |
  *.py
  __pycache__/
hooks: [docs/home.py]
watch: [README.md, fastsde]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            filters: public
            docstring_section_style: list
            docstring_options: { warn_missing_types: false }

nav:
  - Home: index.md
  - Start:
      - install.md
      - from-torchsde.md
      - ode.md
      - recipes.md
      - own-times.md
      - latent-sde.md
      - sde-gan.md
      - tutorial.md
  - Look up:
      - solver.md
      - brownian.md
      - models.md
      - paths.md
      - estimators.md
      - command-line.md
      - jump.md
      - diagnostics.md
      - gpu.md
      - triton.md
      - api.md
  - Measurements:
      - performance.md
      - paper.md
  - Develop:
      - changelog.md
      - contributing.md
      - internals.md
      - simulator.md
