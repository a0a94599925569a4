# The version in .python-version has a build of every test dependency. Without it, any supported Python will do.
PYTHON ?= $(shell command -v python$$(cat .python-version) || echo python3)
NEWEST_PYTHON ?= python3.15
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
SB3_VERSION := $(shell sed -n 's/^stable-baselines3==//p' constraints.txt)
SB3_SOURCE := .conformance/stable_baselines3-$(SB3_VERSION)

.PHONY: demo test lint docs tables conformance wheel-check bench

demo: .venv/.installed
	$(BIN)/python -m sb3_td3x demo

test: .venv/.installed-dev
	$(BIN)/python -m pytest --quiet --numprocesses 2 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

docs: .venv/.installed-dev
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env docs build/docs

tables:
	$(PYTHON) docs/tables.py

conformance: .venv/.installed-dev $(SB3_SOURCE)
	cd $(SB3_SOURCE) && OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/tests/conformance" "$(CURDIR)/$(BIN)/python" \
		-m pytest --quiet --numprocesses 2 -p rebind -rx $$(grep -l TD3 tests/test_*.py)

# This needs no .venv, so it can run while that is built.
wheel-check:
	rm -rf build/wheel
	$(NEWEST_PYTHON) -m venv build/wheel/venv
	build/wheel/venv/bin/pip install --quiet --constraint constraints.txt build hatchling
	build/wheel/venv/bin/python -m build --quiet --no-isolation --outdir build/wheel
	build/wheel/venv/bin/pip install --quiet --constraint constraints.txt "$$(echo build/wheel/*.whl)[onnx]"
	cd build/wheel && venv/bin/python ../../tests/installed.py
	rm -rf build/wheel

# The commit of the last release.
BASELINE ?= 9257462

bench: .venv/.installed-bench .venv/.installed-rltools
	$(BIN)/python -m sb3_td3x bench --baseline "$(BASELINE)" $(if $(ONLY),--only $(ONLY))
	$(MAKE) tables

$(BIN)/python:
	$(PYTHON) -m venv .venv

SETUP := pyproject.toml constraints.txt sb3_td3x/zoo/startup.py

.venv/.installed: $(SETUP) | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# Box2D is built from source. It needs swig but does not ask for it, and so cannot be built in isolation.
.venv/.installed-box2d: constraints.txt | $(BIN)/python
	$(INSTALL) setuptools swig
	PATH="$(CURDIR)/$(BIN):$$PATH" $(INSTALL) --no-build-isolation box2d-py
	touch $@

# dm-control asks for labmaze, which needs Bazel and which its suite of tasks does not use.
.venv/.installed-control: constraints.txt | $(BIN)/python
	$(INSTALL) dm-env lxml
	$(INSTALL) --no-deps dm-control
	touch $@

.venv/.installed-dev: .venv/.installed-box2d .venv/.installed-control

.venv/.installed-%: $(SETUP) | $(BIN)/python
	$(INSTALL) --editable '.[$*]'
	touch $@

# Only the tests are unpacked, so that they run against the installed SB3.
$(SB3_SOURCE): | $(BIN)/python
	$(BIN)/python -m pip download --quiet --no-deps --no-binary stable-baselines3 --dest .conformance \
		stable-baselines3==$(SB3_VERSION)
	tar -xzf $@.tar.gz -C .conformance $(notdir $@)/tests $(notdir $@)/pyproject.toml

# Other platforms, emulated on x86-64 Linux. CI does not run these. CONTRIBUTING.md says what they need.
PLATFORMS_DIR ?= build/platforms
KERNEL_TESTS := tests/engines/test_kernels.py tests/engines/test_arithmetic.py
WINDOWS_TESTS ?= tests/persistence tests/callbacks/test_resume.py $(KERNEL_TESTS)
ARM_TESTS ?= $(KERNEL_TESTS)

.PHONY: test-windows test-arm test-cortex

test-windows:
	platforms/windows.sh "$(PLATFORMS_DIR)/windows" -m pytest --quiet $(WINDOWS_TESTS)

test-arm:
	platforms/arm.sh "$(PLATFORMS_DIR)/arm" -m pytest --quiet $(ARM_TESTS)

test-cortex: .venv/.installed
	$(BIN)/python tests/export/cortex_m4.py
