PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
SB3_VERSION := $(shell sed -n 's/^stable-baselines3==//p' constraints.txt)
SB3_SOURCE := .conformance/stable_baselines3-$(SB3_VERSION)

.PHONY: demo test lint docs conformance bench

demo: .venv/.installed
	$(BIN)/python -m sb3_td3x demo

test: .venv/.installed-dev
	$(BIN)/python -m pytest --quiet --numprocesses 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: .venv/.installed-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

conformance: .venv/.installed-dev $(SB3_SOURCE)
	cd $(SB3_SOURCE) && OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/tests/conformance" "$(CURDIR)/$(BIN)/python" \
		-m pytest --quiet --numprocesses 2 -p rebind -rx $$(grep -l TD3 tests/test_*.py)

bench: .venv/.installed-bench
	$(BIN)/python -m sb3_td3x bench

$(BIN)/python:
	$(PYTHON) -m venv .venv

SETUP := pyproject.toml constraints.txt sb3_td3x/zoo/startup.py

.venv/.installed: $(SETUP) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.installed-%: $(SETUP) | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@

# Only the tests are unpacked, so that they run against the installed SB3.
$(SB3_SOURCE): | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --no-binary stable-baselines3 --dest .conformance \
		stable-baselines3==$(SB3_VERSION)
	tar -xzf $@.tar.gz -C .conformance $(notdir $@)/tests $(notdir $@)/pyproject.toml
