# The hooks use the tools that `./install.sh --dev` pins, so they agree with CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venvs/transformers/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venvs/transformers/bin/ruff format --force-exclude
        language: system
        types: [python]
