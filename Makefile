PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-gpu test-xla lint bench gpu-check

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py --accelerator cpu --strategy dp --precision 16 --devices 2

# Two files at a time, because a test of real processes mostly waits. The cases of one file share their launches.
test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses=2 --dist=loadfile $(PYTEST_ARGS)

# Every test marked cuda, on two simulated GPUs. It needs a C++ compiler.
test-gpu: $(VENV)/.test
	$(BIN)/python tests/simulated_gpu/build.py
	TORCHERE_REQUIRE_GPU=1 PYTHONPATH="$(CURDIR)/tests/simulated_gpu/activate$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(BIN)/python -m pytest -m cuda --numprocesses=2 --dist=loadfile $(PYTEST_ARGS)

# torch_xla needs torch 2.9, our oldest, so it gets an environment of its own, which runs the quick tests too.
test-xla: $(VENV)-xla/.installed
	$(VENV)-xla/bin/python -m pytest -m "xla or not processes" $(PYTEST_ARGS)

$(VENV)-xla/.installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)-xla
	$(VENV)-xla/bin/python -m pip install --quiet torch==2.9.0 torch_xla==2.9.0 --editable ".[test]"
	touch $@

lint: $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(BENCH_ARGS)

# With the Python whose torch sees the GPU, as it is: nothing is installed. PARTS chooses among its parts.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check $(PARTS)

# One stamp for each extra of pyproject.toml, so that a target installs only what it needs.
$(VENV)/.%: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)
