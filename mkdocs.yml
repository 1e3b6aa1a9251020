site_name: dkgp
site_description: Gaussian processes and deep kernels
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections, navigation.footer]
nav:
  - Quick start: index.md
  - Choosing a model: choosing.md
  - Tutorials:
      - First steps:
          - A first Gaussian process: tutorials/first_gp.md
          - From a file to effects and intervals: tutorials/auto.md
          - Messy tables: tutorials/messy_tables.md
          - Composing kernels: tutorials/composing_kernels.md
          - Classification: tutorials/classification.md
      - Maps, series and large data:
          - A map and its uncertainty: tutorials/maps.md
          - Trend, seasons and gaps: tutorials/series.md
          - Large data: tutorials/large_data.md
      - Check a model:
          - Which model should I trust?: tutorials/choosing.md
          - Which likelihood?: tutorials/which_likelihood.md
          - Calibration under shift: tutorials/calibration.md
      - Deep models:
          - Deep kernels: tutorials/deep_kernels.md
          - A function with a jump: tutorials/deep_processes.md
          - Networks of infinite width: tutorials/infinite_width.md
          - Gram matrices that learn: tutorials/kernel_machines.md
      - Tasks, molecules and graphs:
          - A new reaction from ten runs: tutorials/new_reaction.md
          - Molecules: tutorials/molecules.md
          - A citation graph: tutorials/citation_graph.md
      - Start from a trained network:
          - Error bars for a trained network: tutorials/laplace.md
          - A pretrained network: tutorials/pretrained.md
          - Error bars for a fine-tuned model: tutorials/pretrained_laplace.md
      - Simulate and serve:
          - A surrogate for a simulator: tutorials/simulator.md
          - Serving a model: tutorials/serving.md
      - Optimise:
          - A laboratory loop: tutorials/laboratory.md
          - A formulation in a spreadsheet: tutorials/formulation.md
          - Reusing an earlier campaign: tutorials/earlier_campaign.md
          - Inside BoTorch: tutorials/inside_botorch.md
      - Extend dkgp:
          - Your own kernel, likelihood or solver: tutorials/your_own.md
          - Your own layer: tutorials/own_layer.md
  - Models:
      - AutoGP: auto.md
      - GP regression: regression.md
      - Kernels: kernels.md
      - Likelihoods and classes: likelihoods.md
      - Exposure, trials and censoring: observations.md
      - Simulators: simulators.md
      - Large data: large-data.md
      - Deep kernel learning: deep-kernels.md
      - Learning from other tasks: transfer.md
      - Networks of infinite width: infinite-width.md
      - Deep kernel processes: processes.md
      - Deep kernel machines: machines.md
      - Graphs: graphs.md
      - Linearised Laplace: laplace.md
  - Using them:
      - Tables: tables.md
      - Metrics, calibration and plots: evaluation.md
      - Slopes and sensitivity: sensitivity.md
      - Bayesian optimisation: optimization.md
      - Campaigns: campaigns.md
      - Posteriors and training: posterior.md
      - Scaling: scaling.md
      - Saving: saving.md
      - Serving: serving.md
      - Threads and random numbers: threads.md
      - Moving from other libraries: migrating.md
      - Troubleshooting: troubleshooting.md
  - Reference:
      - API: api.md
      - Glossary: glossary.md
      - Benchmarks: benchmarks.md
      - Changelog: changelog.md
      - Architecture: architecture.md
      - Contributing: contributing.md
hooks: [docs/hooks.py]
extra_css: [style.css]
exclude_docs: |
  *.py
  __pycache__/
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - admonition
  - attr_list
  - pymdownx.arithmatex:
      generic: true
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
