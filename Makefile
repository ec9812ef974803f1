# Each target makes .venv and installs what it needs, at the tested versions in constraints.txt.
# `make TARGET PYTHON=/path/to/python` uses that environment as it is, and installs nothing.
# The default is the first supported interpreter on PATH. The search also runs from /, because a version manager
# refuses to start any interpreter here if the version in .python-version is not installed.
SYSTEM_PYTHON ?= $(shell for directory in . /; do for name in python3 python3.15 python3.14; do (cd $$directory && \
	$$name -c 'import sys; assert sys.version_info >= (3, 14); print(sys.executable)') 2>/dev/null && exit; done; done)
INSTALL := .venv/bin/python -m pip install --no-compile --only-binary :all: --constraint constraints.txt

ifeq ($(origin PYTHON),command line)
export PYTHONPATH := $(CURDIR)/src$(if $(PYTHONPATH),:$(PYTHONPATH))
else
PYTHON := .venv/bin/python
PACKAGE := .venv/.package
TEST_TOOLS := .venv/.test
BENCH_PEERS := .venv/.bench
endif

OPENSEARCH ?= /tmp/lcerank-opensearch
CLIENTS := $(patsubst tests/serving/clients/%.txt,.venv-clients/%/.installed,$(wildcard tests/serving/clients/*.txt))

.PHONY: demo install test test-slow test-gpu test-opensearch test-clients fuzz lint lock bench bench-gpu bench-quality bench-serve

demo: $(PACKAGE)
	$(PYTHON) -m lcerank demo -o out/demo --overwrite

install: $(PACKAGE)

test: $(TEST_TOOLS)
	$(PYTHON) -m pytest --numprocesses 2 --dist loadfile

test-slow: $(TEST_TOOLS)
	$(PYTHON) -m pytest -m slow

test-opensearch: $(TEST_TOOLS) $(OPENSEARCH)/bin/opensearch
	PATH="$$PATH:$(OPENSEARCH)/bin" OPENSEARCH_JAVA_HOME="$(OPENSEARCH)/lib/jvm" $(PYTHON) -m pytest -m opensearch

test-clients: $(TEST_TOOLS) $(CLIENTS)
	$(PYTHON) -m pytest -m clients

fuzz: $(TEST_TOOLS)
	$(PYTHON) tests/fuzz.py --seconds 600

test-gpu: $(TEST_TOOLS)
	$(PYTHON) -m pytest -m cuda --no-download

lint: $(TEST_TOOLS)
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(PYTHON) -c "from importlinter.cli import lint_imports_command; lint_imports_command()"

# Requires uv. Resolves the latest release of each dependency that has a wheel.
lock:
	uv pip compile pyproject.toml bench/requirements.txt --all-extras --upgrade --only-binary :all: \
		--python-version 3.14 --no-annotate --custom-compile-command "make lock" --output-file constraints.txt

bench: $(BENCH_PEERS)
	$(PYTHON) -m bench

bench-gpu: $(BENCH_PEERS)
	$(PYTHON) -m bench.gpu $(OPTIONS)

bench-quality: $(BENCH_PEERS)
	$(PYTHON) -m bench.quality $(OPTIONS)

bench-serve: $(BENCH_PEERS) .venv-infinity/.installed
	$(PYTHON) -m bench.serve --infinity .venv-infinity/bin/infinity_emb $(OPTIONS)

$(OPENSEARCH)/bin/opensearch:
	micromamba create --yes --prefix $(OPENSEARCH) --channel conda-forge opensearch=3.5.0

# Some clients and Infinity pin older packages, so each has an environment of its own.
define own-environment
$(SYSTEM_PYTHON) -m venv $(@D)
$(@D)/bin/python -m pip install --requirement $<
touch $@
endef

.venv-clients/%/.installed: tests/serving/clients/%.txt
	$(own-environment)

.venv-infinity/.installed: bench/requirements-infinity.txt
	$(own-environment)

.venv/.package: pyproject.toml constraints.txt
	@$(or $(SYSTEM_PYTHON),false) -c 'import sys; sys.exit(sys.version_info < (3, 14))' || \
		{ echo "lcerank requires Python 3.14 or later. Set SYSTEM_PYTHON=/path/to/python."; exit 1; }
	test -x .venv/bin/pip || $(SYSTEM_PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

.venv/.test: .venv/.package
	$(INSTALL) --editable ".[test]"
	@# On Python 3.15 these two extras compile lz4. Without a C compiler their tests are skipped.
	-$(INSTALL) --no-binary lz4 --editable ".[datasets,pyterrier]"
	touch $@

.venv/.bench: .venv/.package bench/requirements.txt
	$(INSTALL) --editable ".[serve]" --requirement bench/requirements.txt
	touch $@
