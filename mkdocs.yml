site_name: dkgp
site_description: Gaussian processes and deep kernels
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
nav:
  - Quick start: index.md
  - Tutorials:
      - A first Gaussian process: tutorials/first_gp.md
      - Large data: tutorials/large_data.md
      - Classification: tutorials/classification.md
      - Deep kernels, the failure and the cure: tutorials/deep_kernels.md
      - A pretrained network: tutorials/pretrained.md
      - From finite networks to the limit: tutorials/infinite_width.md
  - Manual:
      - GP regression: regression.md
      - Tables: tables.md
      - Kernels: kernels.md
      - Likelihoods and classes: likelihoods.md
      - Large data: large-data.md
      - Deep kernel learning: deep-kernels.md
      - Networks of infinite width: infinite-width.md
      - Posteriors and training: posterior.md
      - Saving: saving.md
      - Benchmarks: benchmarks.md
  - Reference:
      - API: api.md
      - Architecture: architecture.md
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list
            docstring_options:
              warn_missing_types: false
