site_name: fusedgnn
site_description: Fused sparse kernels for graph neural networks
strict: true
theme: readthedocs
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions: [tables, fenced_code]
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            filters: ["!^_"]
            docstring_options: {warn_missing_types: false}
nav:
  - Getting started:
      - index.md
      - getting-started/tutorial.md
  - Guides:
      - guides/layers.md
      - guides/custom-layers.md
      - guides/whole-models.md
      - guides/potentials.md
      - guides/companions.md
      - guides/export.md
      - guides/data.md
      - guides/training.md
      - guides/answers.md
      - guides/sampling.md
      - guides/neighbours.md
      - guides/streaming.md
      - guides/partitioning.md
      - guides/distributed.md
      - guides/algorithms.md
      - guides/backends.md
      - guides/profiling.md
      - guides/tuning.md
      - guides/piuma.md
      - guides/ipu.md
  - Reference:
      - reference/operations.md
      - reference/differences.md
      - reference/performance.md
      - reference/api.md
      - reference/docstrings.md
      - reference/environment.md
      - reference/limits.md
      - architecture.md
  - The papers:
      - papers/index.md
      - papers/fusedmm.md
      - papers/piuma.md
      - papers/ipu.md
      - papers/apu.md
      - papers/hbm.md
