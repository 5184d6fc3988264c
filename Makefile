# The first Python on PATH that is new enough. Choose another with: make lab PYTHON=python3.13
PYTHON ?= $(firstword $(foreach name,python3 python3.14 python3.13 python3.12 python3.11,\
	$(shell $(name) -c 'import sys; sys.version_info >= (3, 11) and print("$(name)")' 2>/dev/null)))
VENV ?= .venv
GPU := $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),gpu)
comma := ,
INSTALLED := pyproject.toml extension/bundle/package.json

.PHONY: lab test lint extension

lab: $(VENV)/has-lab$(GPU)
	$(VENV)/bin/gpulab lab lab

test: $(VENV)/has-test$(GPU)
	$(VENV)/bin/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

lint: $(VENV)/has-test$(GPU)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Needs Node 20 or later. Commit the bundle that this builds.
extension: $(VENV)/has-test$(GPU)
	cd extension && npm ci --no-audit --no-fund && npm run lint
	cd extension && PATH="$(abspath $(VENV))/bin:$$PATH" npm run build

$(VENV)/has-lab$(GPU): $(INSTALLED) | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable ".[chunks$(if $(GPU),$(comma)gpu)]"
	touch $@

$(VENV)/has-test$(GPU): $(INSTALLED) | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable ".[test,chunks$(if $(GPU),$(comma)gpu)]"
	touch $@

$(VENV)/bin/pip:
	$(if $(PYTHON),,$(error gpulab needs Python 3.11 or later on PATH))
	$(PYTHON) -m venv $(VENV)
