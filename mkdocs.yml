site_name: jaxelman
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions: [pymdownx.highlight, pymdownx.superfences, tables, { toc: { permalink: true } }]
plugins:
  - search
  - mkdocs-jupyter: { include: ["*.ipynb"], execute: false, cache: false }
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            separate_signature: true
            show_root_full_path: false
            show_root_heading: true
            show_source: false
exclude_docs: "*.py"
validation:
  anchors: warn
  omitted_files: warn
nav:
  - First steps: [index.md, getting-started.md, choosing.md, glossary.md]
  - Models: [networks.md, reservoirs.md, layered.md, importing.md, delays.md, sparse.md, extending.md, saving.md]
  - Tasks:
      - orbits.md
      - oscillations.md
      - fixed-points.md
      - sweeps.md
      - continuation.md
      - frequency-response.md
      - design.md
      - fitting.md
      - memories.md
      - proofs.md
      - equilibria.md
      - devices.md
      - plots.md
      - command-line.md
  - Notebooks:
      - notebooks/1-elman-paper.ipynb
      - notebooks/2-mam-paper.ipynb
      - notebooks/3-regime-map.ipynb
      - notebooks/4-input-design.ipynb
      - notebooks/5-training.ipynb
      - notebooks/6-layered.ipynb
      - notebooks/7-trained-gru.ipynb
      - notebooks/8-bifurcations.ipynb
      - notebooks/9-oscillations.ipynb
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/orbits.md
      - benchmarks/training.md
      - benchmarks/sweeps.md
      - benchmarks/continuation.md
      - benchmarks/oscillations.md
      - benchmarks/responses.md
      - benchmarks/delays.md
      - benchmarks/exponents.md
      - benchmarks/unroll.md
      - benchmarks/design.md
      - benchmarks/fit.md
      - benchmarks/trained.md
      - benchmarks/reservoirs.md
      - benchmarks/kernels.md
      - benchmarks/memory.md
      - benchmarks/proofs.md
      - benchmarks/calls.md
  - Reference: [reference.md, errata.md, comparison.md, architecture.md]
