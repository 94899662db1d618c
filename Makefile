PYTHON ?= python$(file < .python-version)
BIN := .venv/bin
BUILT := .venv/.built

.PHONY: setup demo test

setup: $(BUILT)

# torch goes in first, so that the extension builds against it and needs no second copy.
$(BUILT): pyproject.toml setup.py $(wildcard csrc/*.* csrc/cuda/*.*)
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "torch>=2.11,<2.17" torchvision "setuptools>=77" wheel ninja
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/pip install --quiet --no-build-isolation -e ".[dev,onnx$(if $(filter Linux,$(shell uname)),$(COMMA)dali)]"
	touch $@

demo: setup
	$(BIN)/python -m fdds.train --task demo --fused

test: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p fdds
	$(BIN)/lint-imports
	$(BIN)/python tools/compile_kernels.py
	$(BIN)/python tools/estimate_gpu.py
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

COMMA := ,
