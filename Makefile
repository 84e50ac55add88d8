PYTHON ?= python3
VENV ?= .venv
MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
BIN := $(VENV)/bin
CLIENTS := .clients
# conftest.py orders the files, so that the long compile test does not run alone at the end.
IN_PARALLEL := --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: serve test test-granite test-clients lint setup

serve: setup  ## Serve MODEL, with any flags in ARGS.
	$(BIN)/warpdecode serve "$(MODEL)" $(ARGS)

test: setup  ## With a GPU its tests run too, one at a time, since some take the whole card.
	$(BIN)/pytest $(if $(shell command -v nvidia-smi),,$(IN_PARALLEL)) $(ARGS)

test-granite: setup  ## Downloads 2.7 GB, and needs about 8 GB of memory.
	$(BIN)/pytest -s -m granite --granite

test-clients: setup $(CLIENTS)/installed  ## Installs five coding tools. Needs npm.
	$(BIN)/pytest tests/clients --clients=$(CLIENTS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info < (3, 11) and sys.exit("warpdecode needs Python 3.11 or later: try make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

$(CLIENTS)/installed: tests/clients/package.json
	$(PYTHON) -m venv $(CLIENTS)/aider
	$(CLIENTS)/aider/bin/pip install --no-compile aider-chat==0.86.2
	cp $< $(CLIENTS)
	npm install --prefix $(CLIENTS) --no-audit --no-fund
	touch $@
