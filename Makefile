PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PACKAGES := cli corpora model_cards modeling_cocondenser recipes retrieval trainers

.PHONY: install demo test lint benchmark gpu-check

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/cocondenser demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

benchmark: install
	$(BIN)/python benchmarks/speed

# Installs and downloads nothing: it uses .venv if that exists, and else the torch that PYTHON has.
gpu-check: RUN = PYTHONPATH=$$link HF_HUB_OFFLINE=1 $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON))
gpu-check:
	link=$$(mktemp -d) && trap 'rm -r $$link' EXIT && ln -s $(CURDIR) $$link/cocondenser && \
	$(RUN) -c 'import sys, torch; torch.cuda.is_available() or sys.exit("torch finds no CUDA device.")' && \
	{ $(RUN) -m pytest -q -k cuda tests/test_gradient_cache.py tests/test_devices.py; tests=$$?; \
	  $(RUN) benchmarks/speed --device cuda --random-weights && exit $$tests; }

# mypy needs the root under its import name, hence the link.
lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p $(VENV)/typed && ln -sfn $(CURDIR) $(VENV)/typed/cocondenser
	cd $(VENV)/typed && ../bin/mypy --config-file $(CURDIR)/pyproject.toml $(PACKAGES:%=-p cocondenser.%)
