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
  - Guide: index.md
  - tutorial.md
  - Models:
      - layers.md
      - custom-layers.md
      - whole-models.md
      - companions.md
      - operations.md
      - differences.md
  - Training:
      - data.md
      - training.md
      - answers.md
      - sampling.md
      - neighbours.md
      - streaming.md
      - partitioning.md
      - distributed.md
  - algorithms.md
  - Devices:
      - backends.md
      - piuma.md
      - ipu.md
      - profiling.md
  - papers.md
  - Speed:
      - performance.md
      - tuning.md
  - Reference:
      - api.md
      - limits.md
      - architecture.md
