# Each target first sets up what it needs in .venv. With `VENV=` it uses $(PYTHON) as it is, and installs nothing.
PYTHON ?= python3
VENV ?= .venv
# A GPU is shared, so its tests take fewer processes than there may be cores.
GPU_JOBS ?= 4
# The card that `test-emulated` stands in for. See docs/emulator.md.
MACHINE ?= sm_90
# Triton Inference Server's Python backend needs NumPy below 2, so it has an environment of its own.
TRITON_VENV ?= build/triton-venv

ifeq ($(VENV),)
RUN := PYTHONPATH="$(CURDIR)/src" $(PYTHON)
needs =
else
RUN := $(VENV)/bin/python
needs = $(VENV)/.has-$(1)
endif
INSTALL := $(RUN) -m pip install --quiet --disable-pip-version-check --editable
# The extra that suits this machine's NVIDIA driver, or nothing where there is none.
GPU_EXTRA := $(RUN) -c "from tactica.runtime.discovery import *; v = driver_version(); print(extra_for(v) if v else '')"

.PHONY: demo test test-gpu test-emulated test-serve test-torch lint clean

demo: $(call needs,gpu)
	$(RUN) examples/demo.py build/demo

test: $(call needs,test)
	$(RUN) -m pytest -n auto --maxprocesses 8 --dist worksteal $(ARGS)

test-gpu: $(call needs,test)
	$(RUN) -m pytest -n $(GPU_JOBS) --dist worksteal --device cuda $(ARGS)

test-emulated: $(call needs,test)
	$(RUN) -m pytest -n auto --maxprocesses 8 --dist worksteal --device cuda --emulate $(MACHINE) $(ARGS)

# Starts real servers, on loopback.
test-serve: $(call needs,serve) $(TRITON_VENV)/.ready
	TACTICA_TRITON_VENV="$(TRITON_VENV)" $(RUN) -m pytest tests/serving/live_*.py $(ARGS)

test-torch: $(call needs,torch)
	$(RUN) -m pytest tests/pytorch $(ARGS)

lint: $(call needs,lint)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy
	$(RUN) -c "from importlinter.cli import lint_imports_command; lint_imports_command()"

clean:
	rm -rf .venv build dist

$(VENV)/.has-base: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) .
	@touch $@

$(VENV)/.has-gpu: $(VENV)/.has-base
	@extra=$$($(GPU_EXTRA)) && if [ -n "$$extra" ]; then echo "Installing the $$extra extra"; $(INSTALL) ".[$$extra]"; fi
	@touch $@

# Kernels compile without a GPU, so where there is none the tests still get the compilers.
$(VENV)/.has-test: $(VENV)/.has-base
	extra=$$($(GPU_EXTRA)) && $(INSTALL) ".[test,$${extra:-test-kernels}]"
	@touch $@

$(VENV)/.has-serve: $(VENV)/.has-test
	$(INSTALL) ".[serve,test-serve]"
	@touch $@

$(VENV)/.has-torch: $(VENV)/.has-test
	$(INSTALL) ".[torch]"
	@touch $@

$(TRITON_VENV)/.ready: pyproject.toml
	$(PYTHON) -m venv $(TRITON_VENV)
	$(TRITON_VENV)/bin/python -m pip install --quiet --editable . "numpy<2"
	$(TRITON_VENV)/bin/python -m pip install --quiet --no-deps nvidia-pytriton==0.7.0
	@touch $@

$(VENV)/.has-lint: $(VENV)/.has-test
	$(INSTALL) ".[lint]"
	@touch $@
