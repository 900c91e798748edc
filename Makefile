PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick lint gpu-check

demo: .venv/.base
	$(BIN)/pretrain demo

test: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile

test-quick: .venv/.dev
	$(BIN)/pytest -n 2 --dist loadfile -m "not slow"

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable .
	touch $@

# After the base install, because DeepSpeed's build looks for torch.
.venv/.dev: .venv/.base
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
