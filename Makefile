# The first Python on PATH that is new enough. Choose another with: make lab PYTHON=python3.13
PYTHON ?= $(firstword $(foreach name,python3 python3.14 python3.13 python3.12 python3.11,\
	$(shell $(name) -c 'import sys; sys.version_info >= (3, 11) and print("$(name)")' 2>/dev/null)))
VENV ?= .venv
INSTALL ?= $(VENV)/bin/pip install
UV := $(VENV)/bin/uv
GPU := $(if $(shell nvidia-smi -L 2>/dev/null | grep ^GPU),gpu)
comma := ,
PYTORCH := 2.13.0
INSTALLED := pyproject.toml extension/bundle/package.json

.PHONY: lab test-env pytorch test lint extension node-modules beside-pytorch lowest

lab: $(VENV)/has-lab$(GPU)
	$(VENV)/bin/gpulab lab lab

test-env: $(VENV)/has-test$(GPU)

# Without it, the tests that import PyTorch are skipped.
pytorch: $(VENV)/has-pytorch-$(PYTORCH)

test: $(VENV)/has-test$(GPU)
	$(VENV)/bin/pytest --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder

lint: $(VENV)/has-test$(GPU)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

# Needs Node 20 or later. Commit what this builds: extension/bundle and gpulab/notebook/static.
extension: $(VENV)/has-test$(GPU) node-modules
	cd extension && npm run lint
	cd extension && PATH="$(abspath $(VENV))/bin:$$PATH" npm run build

node-modules: extension/node_modules/has-all

# Resolves only, beside the newest PyTorch and the first whose build on PyPI is for CUDA 13.
beside-pytorch: $(UV)
	newest=$$(echo torch | $(UV) pip compile --quiet --no-deps --no-header --no-annotate -) && \
	for torch in $$newest torch==2.11.0; do \
		printf '%s\n' ".[gpu,chunks,gpu-chunks,webgpu]" $$torch | $(UV) pip compile --quiet - | grep -x $$torch || exit; \
	done

# Each requirement at its lower bound. For CUDA's libraries, that is what PyTorch 2.10 pins.
lowest: $(UV)
	$(UV) venv --quiet --clear --python 3.11 $(VENV)/lowest
	$(UV) pip install --quiet --python $(VENV)/lowest --resolution lowest-direct \
		--editable ".[test,chunks,webgpu]" nvidia-nvjitlink==13.0.88
	$(VENV)/lowest/bin/pytest -m "smoke and not gpu" $$(grep -l mark.smoke tests/test_*.py)

$(VENV)/has-lab$(GPU): $(INSTALLED) | $(VENV)/bin/pip
	$(INSTALL) --quiet --editable ".[chunks,webgpu$(if $(GPU),$(comma)gpu$(comma)gpu-chunks)]"
	touch $@

$(VENV)/has-test$(GPU): $(INSTALLED) | $(VENV)/bin/pip
	$(INSTALL) --quiet --editable ".[test,chunks,webgpu$(if $(GPU),$(comma)gpu$(comma)gpu-chunks)]"
	touch $@

# pip chooses the file, so that its settings can offer a CPU build. PyPI's runs on a CPU too, but pins
# CUDA's libraries, so it is resolved together with gpulab.
$(VENV)/has-pytorch-$(PYTORCH): | $(VENV)/has-test$(GPU)
	$(VENV)/bin/pip download --quiet --no-deps --dest $(VENV)/wheels torch==$(PYTORCH)
	$(INSTALL) --quiet --editable ".[test,chunks,webgpu$(if $(GPU),$(comma)gpu$(comma)gpu-chunks)]" $(VENV)/wheels/torch-*.whl
	rm -r $(VENV)/wheels
	touch $@

extension/node_modules/has-all: extension/package.json extension/package-lock.json
	cd extension && npm ci --no-audit --no-fund
	touch $@

$(UV): | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet "uv>=0.13"

$(VENV)/bin/pip:
	$(if $(PYTHON),,$(error gpulab needs Python 3.11 or later on PATH))
	$(PYTHON) -m venv $(VENV)
