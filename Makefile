PYTHON ?= python3
VENV ?= .venv
# Which JAX `make lab` installs: cpu, cuda12 or cuda13.
JAX ?= $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda12 || echo cpu)

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet

.PHONY: lab test lint bench pictures announce

lab: announce $(VENV)/.installed $(VENV)/.jax-$(JAX)
	$(BIN)/jaxviz lab notebooks $(LAB_OPTIONS)

test: $(VENV)/.installed
	$(BIN)/pytest -n 2 --dist loadfile

lint: $(VENV)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.installed
	$(BIN)/python -m benchmarks.run

pictures: $(VENV)/.installed
	$(BIN)/python -m docs.make_pictures

announce:
ifneq ($(JAX),cpu)
	@echo "Using CUDA-enabled JAX ($(JAX)), a download of about 3 GB the first time."
	@echo "It is the default with an NVIDIA driver. To do without: make lab JAX=cpu"
endif

$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "jaxviz needs Python 3.11 or newer. Try: make PYTHON=python3.12")'
	@echo "Installing into $(VENV); this takes a few minutes the first time."
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) --editable '.[dev]'
	touch $@

$(VENV)/.jax-%: $(VENV)/.installed
	$(INSTALL) 'jax[$*]'
	touch $@
