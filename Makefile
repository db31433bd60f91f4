# Every target installs what it needs into .venv. None needs root.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(PYTHON) scripts/install.py

.PHONY: demo install install-train test lint bench bench-endurance lock

demo: install
	@$(BIN)/repairgym demo

install:
	@$(INSTALL)

install-train:
	@$(INSTALL) --extra train

test:
	@$(INSTALL) --extra train --extra swebench --group dev
	$(BIN)/pytest -n 2 --dist loadfile

lint:
	@$(INSTALL) --extra train --extra swebench --group dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench:
	@$(INSTALL) --extra swebench
	$(BIN)/python -m benchmarks --out bench.json

bench-endurance:
	@$(INSTALL) --extra swebench
	$(BIN)/python -m benchmarks --out bench-endurance.json \
		--only native_resets native_chain docker_resets docker_chain loading

lock: install
	$(BIN)/uv pip compile pyproject.toml --all-extras --group dev --universal \
		--python-version 3.11 --no-header --no-annotate --quiet -o constraints.txt
