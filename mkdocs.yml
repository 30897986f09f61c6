site_name: lightning_zero
site_description: ZeRO strategies for PyTorch Lightning
strict: true
use_directory_urls: false  # so that links also work without a server
hooks: [docs/site_hooks.py]
watch: [README.md, lightning_zero]
exclude_docs: |
  site_hooks.py
  __pycache__/
not_in_nav: /source/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false  # never import the package, which needs torch
            docstring_section_style: list
            heading_level: 3
            line_length: 100
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_toc_entry: false
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Start:
      - Choosing a strategy: choosing.md
      - How ZeRO works: how-zero-works.md
      - Moving from another strategy: moving.md
      - The demo: demo.md
      - Planning memory: plan.md
      - Examples: source/examples/README.md
      - Notebooks: source/notebooks/files.md
  - Guide:
      - Strategies: strategies.md
      - Stage 3: stage3.md
      - Offload: offload.md
      - Activations: activations.md
      - Pretrained models: pretrained.md
      - Experts: experts.md
      - Tensor parallelism: tensor-parallelism.md
      - Context parallelism: context-parallelism.md
      - Slow networks: slow-networks.md
      - Bagua: bagua.md
      - Fabric: fabric.md
      - Plain loop: plain-loop.md
      - Checkpoints: checkpoints.md
      - Several hosts, and failures: hosts.md
      - Testing: testing.md
      - Checking your GPUs: gpus.md
  - Reference:
      - API: api.md
      - Differences from DDP: differences.md
      - Errors: errors.md
      - Benchmarks: benchmarks.md
  - Development:
      - Architecture: architecture.md
      - Contributing: contributing.md
