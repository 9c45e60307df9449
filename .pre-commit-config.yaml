repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix
        language: python
        additional_dependencies: &ruff ["ruff>=0.17,<0.18"] # as in pyproject.toml's group "lint"
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format
        language: python
        additional_dependencies: *ruff
        types_or: [python, markdown]
