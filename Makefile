# make train ARGS="data.root=photos"
PYTHON ?= python3
# Picks torch's CPU build or one for a given CUDA: the index URL that PyTorch's install page shows
# for it. Empty takes the build that pip picks.
TORCH_INDEX ?=
ARGS ?=

BIN := .venv/bin
TORCH := .venv/.torch$(addprefix -,$(notdir $(TORCH_INDEX:/=)))
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadscope

.DEFAULT_GOAL := help
.PHONY: help train drill test test-slow test-cuda gpu-check bench soak lint format docs install clean

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / {printf "  make %-10s %s\n", $$1, $$2}' Makefile

train: .venv/.installed ## Train: on the built-in digits, or with ARGS="data.root=photos"
	@$(BIN)/python src/train.py $(ARGS)
	@echo "To use these commands, first run: source .venv/bin/activate"

drill: .venv/.installed ## Prove that the configuration in ARGS resumes exactly
	@$(BIN)/onward drill $(ARGS)

test: .venv/.installed-dev ## Run the quick tests, which need no network
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/.installed-dev ## Run the tests with longer trainings, many processes, servers or downloads
	$(PYTEST) -m slow $(ARGS)

test-cuda: .venv/.installed-dev ## Run the tests that need a GPU
	$(PYTEST) -m cuda $(ARGS)

gpu-check: .venv/.installed-dev ## On a GPU: measure throughput, drill and test, in 8 minutes
	$(BIN)/python -m benchmarks.gpu $(ARGS)

bench: .venv/.installed ## Measure speed against the baselines
	$(BIN)/python -m benchmarks.speed $(ARGS)

soak: .venv/.installed-dev ## Kill runs 200 times and compare them with unbroken ones
	$(BIN)/python -m benchmarks.soak $(ARGS)

lint: .venv/.installed-dev ## Check style, types and the direction of imports
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: .venv/.installed-dev ## Fix what can be fixed automatically
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

docs: .venv/.installed ## Write the keys in docs/reference.md again
	$(BIN)/python -m scripts.reference

install: .venv/.installed ## Only build .venv

clean: ## Remove build leftovers; runs, exports and .venv stay
	rm -rf build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	find src tests benchmarks -name __pycache__ -prune -exec rm -rf {} +

$(TORCH):
	@$(PYTHON) -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 14))' || \
		{ echo "Onward needs Python 3.11, 3.12 or 3.13. Name one: make PYTHON=python3.12"; exit 2; }
	@echo "Building .venv. The first time, this takes a few minutes."
	@test -x $(BIN)/pip || $(PYTHON) -m venv .venv
ifneq ($(TORCH_INDEX),)
	@$(BIN)/python -m pip uninstall --quiet --yes torch torchvision
	@$(PIP) torch torchvision --index-url $(TORCH_INDEX)
endif
	@rm -f .venv/.torch-* && touch .venv/.torch $@

.venv/.installed: $(TORCH) pyproject.toml constraints.txt
	@$(PIP) --editable . && touch $@

.venv/.installed-dev: .venv/.installed
	@$(PIP) --editable ".[dev]" && touch $@
