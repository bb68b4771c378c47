# Each target first sets up .venv, with the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint docs benchmark gpu

install: .venv/installed

demo: install
	$(BIN)/python scripts/train.py

test: install
	$(BIN)/python -m pytest -q -n auto

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

docs: install
	$(BIN)/python scripts/reference.py

benchmark: install
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[benchmark]'
	$(BIN)/python scripts/benchmark.py $(ARGS)

gpu: install
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[benchmark]' 'jax[cuda13]'
	$(BIN)/python -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no GPU.")'
	TORCHINDUCTOR_COMPILE_THREADS=1 $(BIN)/python -m pytest -q -n auto --maxprocesses 16 tests/test_gpu*.py
	$(BIN)/python scripts/benchmark.py --device cuda

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
