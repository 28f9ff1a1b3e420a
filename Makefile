# Each target sets up what it needs in .venv. PYTHON must be 3.11 or newer.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
# Without bytecode, every worker of every run would compile the tests again.
PYTEST := env -u PYTHONDONTWRITEBYTECODE $(BIN)/python -m pytest

.PHONY: demo test test-dashboard test-cluster test-frameworks test-package pythons dist lint bench bench-cluster bench-scheduler bench-train bench-scale chaos compiled

demo: compiled
	$(BIN)/python -m bench.demo

# Most tests wait on processes, so there are more workers than a small machine has cores.
test: compiled
	$(PYTEST) -n 6 $(ARGS)

# Some tests run jobs under other versions of Python, and are skipped where a version is missing.
pythons:
	@for minor in 9 10 11 12 13 14; do tools/find-python --install 3.$$minor || exit; done

# This needs Chromium on PATH.
test-dashboard: compiled
	$(PYTEST) -n 2 tests/dashboard $(ARGS)

# Installs what `dist` has built, outside this directory, and trains with it. Also types the
# README and the first job's page into a shell.
test-package: dist
	$(PYTEST) -n 3 tests/package $(ARGS)

# The wheel is built from the sdist, which shows that one to be whole.
dist: $(READY)
	rm -rf dist
	$(BIN)/python -m build --no-isolation

# These five need root, for namespaces or a real cluster. See tools/test-cluster for using your own.
test-cluster: compiled
	tools/test-cluster $(ARGS)

test-frameworks: compiled
	tools/framework-env >/dev/null
	tools/offline $(PYTEST) -n 4 tests/frameworks $(ARGS)

bench-cluster: compiled
	tools/test-cluster bench $(ARGS)

bench-scale: compiled
	$(BIN)/python -m bench.scale $(ARGS)

chaos: compiled
	$(BIN)/python -m chaos --faults 500 $(ARGS)
	$(BIN)/python -m chaos --in-place --faults 200 $(ARGS)
	tools/test-cluster chaos --faults 500 $(ARGS)
	tools/test-cluster chaos --in-place --faults 48 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: compiled
	$(BIN)/python -m bench.compare $(ARGS)

bench-scheduler: compiled
	$(BIN)/python -m bench.scheduler $(ARGS)

bench-train: compiled
	$(BIN)/python -m bench.train $(ARGS)

# As pip does for a real installation. Every command would otherwise start more slowly wherever
# PYTHONDONTWRITEBYTECODE is set.
compiled: $(READY)
	@$(BIN)/python -m compileall -q src

$(READY): pyproject.toml requirements-dev.txt constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -r requirements-dev.txt -e .
	@touch $@
