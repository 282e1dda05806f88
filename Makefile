PYTHON ?= python3
PYTHON314 ?= python3.14
VENV ?= .venv
BIN := $(VENV)/bin
XLA_PINS := torch==2.9.0 torch_xla==2.9.0
PREEMPTION_TESTS := tests/trainer/checkpointing/test_preemption.py tests/data/test_worker_signals.py

# Two files at a time. The cases of one file share their launches.
PARALLEL := --numprocesses=2 --dist=loadfile --no-loadscope-reorder

.PHONY: demo test test-heavy test-examples test-large-models test-libraries test-gpu test-xla test-py314 lint bench gpu-check bytecode

demo: $(VENV)/.examples
	$(BIN)/python examples/digits.py --accelerator cpu --strategy dp --precision 16 --devices 2

test: $(VENV)/.test bytecode
	$(BIN)/python -m pytest -m "not heavy and not examples and not libraries and not large_models" $(PARALLEL) $(PYTEST_ARGS)

# Jobs on clusters and against servers, and others that take long to start.
test-heavy: $(VENV)/.test bytecode
	$(BIN)/python -m pytest -m heavy $(PARALLEL) $(PYTEST_ARGS)

# Each example, trained until it is good. CI has no time for these, and runs only `make demo`.
test-examples: $(VENV)/.test $(VENV)/.large-models bytecode
	$(BIN)/python -m pytest -m examples --numprocesses=2 $(PYTEST_ARGS)

# Meshes of four ranks, DeepSpeed, float8, PEFT and Fabric on several ranks.
test-large-models: $(VENV)/.test $(VENV)/.large-models bytecode
	$(BIN)/python -m pytest -m large_models $(PARALLEL) $(PYTEST_ARGS)

# Libraries that are built on Lightning, with and without `torchere run`.
test-libraries: $(VENV)/.test $(VENV)/.libraries bytecode
	$(BIN)/python -m pytest tests/libraries --numprocesses=2 $(PYTEST_ARGS)

# Every test marked cuda, on two simulated GPUs. It needs a C++ compiler.
test-gpu: $(VENV)/.test bytecode
	$(BIN)/python tests/simulated_gpu/build.py
	TORCHERE_REQUIRE_GPU=1 PYTHONPATH="$(CURDIR)/tests/simulated_gpu/activate$${PYTHONPATH:+:$$PYTHONPATH}" \
		$(BIN)/python -m pytest -m cuda $(PARALLEL) $(PYTEST_ARGS)

# torch_xla needs torch 2.9, our oldest, so it gets an environment of its own, which runs the quick tests too.
test-xla: $(VENV)-xla/.installed bytecode
	$(VENV)-xla/bin/python -m pytest -m "xla or not processes" $(PARALLEL) $(PYTEST_ARGS)

$(VENV)-xla/.installed: pyproject.toml $(VENV)-xla/.torch
	$(VENV)-xla/bin/python -m pip install --quiet $(XLA_PINS) --editable ".[xla,test-core]"
	touch $@

# Apart from the rest, so that CI can install these large wheels while it does other things.
$(VENV)-xla/.torch:
	$(PYTHON) -m venv $(VENV)-xla
	$(VENV)-xla/bin/python -m pip install --quiet $(XLA_PINS)
	touch $@

# The newest Python, whose loaders start their workers from a fork server: the quick tests, and those of pre-emption.
test-py314: $(VENV)-py314/.installed
	$(VENV)-py314/bin/python -m compileall -q torchere tests
	$(VENV)-py314/bin/python -m pytest -m "not processes" $(PARALLEL) $(PYTEST_ARGS)
	$(VENV)-py314/bin/python -m pytest -m "processes and not heavy" --numprocesses=2 $(PREEMPTION_TESTS) $(PYTEST_ARGS)

# If that Python has a torch already, it is used, and no other is downloaded.
$(VENV)-py314/.installed: pyproject.toml
	$(PYTHON314) -c 'import sys; assert sys.version_info[:2] == (3, 14), "Set PYTHON314 to a Python 3.14."'
	$(PYTHON314) -m venv --system-site-packages $(VENV)-py314
	$(VENV)-py314/bin/python -m pip install --quiet --editable ".[test-core]"
	touch $@

# Where PYTHONDONTWRITEBYTECODE is set, each of the tests' many processes would otherwise compile the source again.
bytecode:
	$(PYTHON) -m compileall -q torchere tests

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
