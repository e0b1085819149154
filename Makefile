PYTHON ?= python3
DIST ?= dist
VENV := .venv
BIN := $(VENV)/bin
READY := $(VENV)/.installed-test
unexport PYTHONDONTWRITEBYTECODE
export PATH := $(abspath $(BIN)):$(PATH)

BENCHMARKS := similarity embeddings top_k billion inputs experts router quint online suggestions delivery localized scaling executors commands first_run

.PHONY: demo test test-cluster dist lint bench docs clean java

demo: $(VENV)/.installed  ## The whole pipeline on a generated community
	$(BIN)/kithgraph run conf/demo.toml

test: $(READY)  ## Every test that needs no server
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-cluster: $(READY)  ## The slow tests; or some, as `make test-cluster ONLY="airflow or installs"`
	$(BIN)/pytest -m cluster -k "$(ONLY)" --numprocesses 2 --dist loadfile

dist:  ## The environment for a cluster, as a directory and as an archive
	rm -rf $(DIST)/environment
	PYTHON=$(PYTHON) sh deploy/build-environment.sh $(DIST)/environment
	tar -C $(DIST)/environment -cf - . | gzip -1 > $(DIST)/environment.tar.gz

lint: $(VENV)/.installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(addprefix bench-,$(BENCHMARKS))  ## About three hours; or one, as `make bench-similarity`

bench-%: $(VENV)/.installed-bench
	$(BIN)/python -m tests.benchmarks.$* $(CASES)

docs: $(VENV)/.installed  ## Rewrite docs/commands.md and the type stub from the commands' declarations
	$(BIN)/python -m tests.cli.reference > docs/commands.md
	$(BIN)/python -m tests.api.stub > lib/kithgraph/__init__.pyi

clean:
	rm -rf $(VENV) build dist out

java:
	@sh deploy/ensure-java.sh

$(VENV)/.installed: pyproject.toml conf/constraints.txt | java
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint conf/constraints.txt --editable .
	@touch $@

.PRECIOUS: $(VENV)/.installed-%
$(VENV)/.installed-%: $(VENV)/.installed
	$(BIN)/pip install --quiet --constraint conf/constraints.txt --editable '.[$*]'
	@touch $@

