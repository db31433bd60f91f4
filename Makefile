# Every target but test-gpu installs what it needs into .venv. None needs root.
BIN := .venv/bin
PYTHON ?= $(if $(realpath $(BIN)/python),$(BIN)/python,python3)
INSTALL := $(PYTHON) scripts/install.py
# All but vLLM, whose wheel needs a GPU and pins its own torch.
EXTRAS := embedding mini-swe-agent ray swebench train trl wandb
# torch's threads spin on a busy core.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder
# Tests and benchmarks start many interpreters, which should not each compile what they import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo install install-train install-dev test test-all test-gpu lint soak fuzz
.PHONY: bench bench-endurance bench-learning lock

demo: install
	@$(BIN)/repairgym demo

install:
	@$(INSTALL)

install-train:
	@$(INSTALL) train

install-dev:
	@$(INSTALL) $(EXTRAS) dev

# A test that hangs fails, and shows its threads.
test: install-dev
	$(PYTEST) -m "not thorough" --max-worker-restart 0 -o faulthandler_timeout=600 -o faulthandler_exit_on_timeout=true

test-all: install-dev
	$(PYTEST)

# This installs nothing, so it runs offline on the torch and transformers that a machine has.
test-gpu: export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
test-gpu:
	@$(PYTHON) -c "import sys, torch; sys.exit(None if torch.cuda.is_available() else 'torch sees no CUDA GPU.')"
	$(PYTHON) -m pytest tests/gpu
	$(PYTHON) -m benchmarks.full_size

# Beside the tests, mypy should use the time in which they wait for a build.
lint: install-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice $(BIN)/mypy

soak: install-dev
	$(BIN)/python -m benchmarks.soak $(ARGS)

fuzz:
	@$(INSTALL) dev fuzz
	PYTHONPATH=tests:tests/support $(BIN)/python -m fuzzing $(ARGS)

bench:
	@$(INSTALL) swebench
	$(BIN)/python -m benchmarks --out bench.json

bench-endurance:
	@$(INSTALL) swebench
	$(BIN)/python -m benchmarks --out bench-endurance.json \
		--only native_resets native_chain docker_resets docker_chain loading

bench-learning:
	@$(INSTALL) train
	$(BIN)/python -m benchmarks.learning

lock: install
	$(BIN)/uv pip compile pyproject.toml $(EXTRAS:%=--extra %) --group dev --group fuzz --universal \
		--python-version 3.11 --no-header --no-annotate --quiet -o constraints.txt
