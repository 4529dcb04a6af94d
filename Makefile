PYTHON ?= python3
BIN := .venv/bin
SUDO := $(shell [ "$$(id -u)" = 0 ] || echo sudo)
PYTEST := $(BIN)/pytest -q -n auto --dist worksteal
RARELY_IMPORTED := /(tests?|pip|mypyc?|fontTools|pygments|setuptools|torchao/prototype|testing/_internal|_vendor)/
RARELY_IMPORTED := $(RARELY_IMPORTED)|/sympy/(physics|combinatorics|parsing|stats)/|/transformers/models/(?!auto/)

# The tests start Python many times, and without bytecode each would compile qdsl again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run test test-full lint generated toolchain compilers

run: .venv/installed toolchain
	$(BIN)/qdsl build docs/my_fp4.qdsl --out build/my_fp4
	$(BIN)/qdsl fuzz docs/my_fp4.qdsl
	$(BIN)/python docs/quickstart.py

test: lint toolchain
	$(PYTEST) -m "not full"

# This adds real hiprtc where micromamba can install it, and all the library under nvcc where there is one.
test-full: lint toolchain
	$(PYTEST)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

generated: .venv/installed
	$(BIN)/python -m tests.codegen.test_generated

# Development uses one version of torch; the package itself takes any from 2.11 on.
# pip would compile every module to bytecode on one core, and most of them are never imported.
.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --no-compile torch==2.13.0 --editable ".[dev]"
	-$(BIN)/python -m compileall -qq -j0 -x '$(RARELY_IMPORTED)' .venv/lib
	touch $@

# The simulator needs a C++ compiler, and the AMD targets a clang that knows them.
toolchain: .venv/installed
	@command -v c++ >/dev/null && $(BIN)/python -m qdsl.runtime gfx950 >/dev/null 2>&1 || $(MAKE) compilers

compilers:
	$(SUDO) apt-get update -qq
	$(SUDO) apt-get install -y -qq --no-install-recommends g++ clang-22 lld-22 llvm-22
