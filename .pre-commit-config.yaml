# The hooks call `make`, so they use the versions in constraints-dev.txt, as CI does.
repos:
  - repo: local
    hooks:
      - id: lint
        name: make lint
        entry: make lint
        language: system
        pass_filenames: false
        files: \.(py|ipynb)$|^pyproject\.toml$
      - id: docs
        name: make docs
        entry: make docs
        language: system
        pass_filenames: false
        files: \.md$|^(docs/|lightning_zero/|mkdocs\.yml$)
      - id: test
        name: make test
        entry: make test
        language: system
        pass_filenames: false
        always_run: true
        stages: [manual]
      - id: test-slow
        name: make test-slow
        entry: make test-slow
        language: system
        pass_filenames: false
        always_run: true
        stages: [manual]
