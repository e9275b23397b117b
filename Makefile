# Every target sets up what it needs. Options go in ARGS: make serve ARGS="--port 9000"
PYTHON ?= python3
ARGS ?=

SERVE := .venv
DEV := .venv-dev

.PHONY: help serve test lint format bench container clean

help: ## List the targets
	@sed -n 's/^\([a-z]*\):.*## /\1\t/p' $(MAKEFILE_LIST)

serve: $(SERVE)/.installed ## Serve the bundled model at http://127.0.0.1:8000
	exec $(SERVE)/bin/histovote serve --workspace "$${HISTOVOTE_WORKSPACE:-workspace}" $(ARGS)

test: $(DEV)/.installed ## Run the tests, in two processes
	$(DEV)/bin/python -m pytest --numprocesses 2 --dist loadfile $(ARGS)

lint: $(DEV)/.installed ## Check style, types and the direction of imports
	$(DEV)/bin/ruff check
	$(DEV)/bin/ruff format --check
	$(DEV)/bin/mypy
	$(DEV)/bin/lint-imports --no-cache

format: $(DEV)/.installed ## Fix what ruff can fix
	$(DEV)/bin/ruff check --fix-only
	$(DEV)/bin/ruff format

bench: $(DEV)/.installed ## Time the service beside its peers
	$(DEV)/bin/python -m benchmarks.serving $(ARGS)

container: ## Build the image, and classify, scan and train in it
	$(PYTHON) .ci/check_container.py

clean: ## Delete the environments and the builds
	rm -rf $(SERVE) $(DEV) dist

# Where there is an NVIDIA driver, the CUDA libraries come too.
CUDA ?= $(wildcard /dev/nvidiactl)
COMMA := ,
$(SERVE)/.installed: EXTRAS := $(if $(CUDA),[cuda])
$(DEV)/.installed: EXTRAS := [dev$(if $(CUDA),$(COMMA)cuda)]

%/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "histovote needs Python 3.11 or later. Name one: make PYTHON=python3.12 $(MAKECMDGOALS)")'
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --no-compile --editable '.$(EXTRAS)'
	@touch $@
