# make demo   check and time each family on every backend present
# make test   run the tests; ARGS goes to pytest
# make docs   build the manual into build/docs/
# make lint   run the linters
# make dist   build an sdist, and from it a Linux wheel, into dist/
#
# Each installs what it needs under .venvs/, with PYTHON. To download nothing, name an interpreter
# that has the packages already, as in `make test USE_PYTHON=python3`. It is left unchanged.

PYTHON ?= python3

# Drivers from 580 on run CUDA 13, and those from 525 on run CUDA 12. To choose for yourself,
# pass DRIVER=cuda13, cuda12 or none.
DETECTED := $(shell nvidia-smi --query-gpu=driver_version --format=csv,noheader 2>/dev/null | \
	awk -F. 'NR == 1 && /^[0-9]/ && $$1 >= 525 { print ($$1 >= 580 ? "cuda13" : "cuda12") }')
DRIVER := $(or $(DETECTED),none)

# The tests start a hundred interpreters, which would each compile diffqr's modules.
unexport PYTHONDONTWRITEBYTECODE

ifdef USE_PYTHON
  # The launcher is built for that interpreter, in a folder that joins its path.
  RUN := .venvs/site-$(shell $(USE_PYTHON) -c "import sys; print(sys.implementation.cache_tag)")
  RUN_PYTHON := $(USE_PYTHON)
  RUN_PATH := $(CURDIR):$(CURDIR)/$(RUN)
  INSTALL := --no-index --no-deps --no-build-isolation --upgrade --target $(RUN) .
  DOCS_PYTHON := $(USE_PYTHON)
  LINT_BIN := $(shell $(USE_PYTHON) -c "import sysconfig; print(sysconfig.get_path('scripts'))")
  DIST_BIN := $(LINT_BIN)
  DIST_OPTIONS := --no-isolation
else
  RUN := .venvs/run-$(DRIVER)
  RUN_PYTHON := $(RUN)/bin/python
  RUN_PATH := $(CURDIR)
  RUN_PACKAGES := $(RUN)/.packages
  WITHOUT_GPU := $(if $(filter none,$(DRIVER)),-m "not gpu")
  INSTALL := ".$(if $(filter-out none,$(DRIVER)),[$(DRIVER)])"
  DOCS_PYTHON := .venvs/docs/bin/python
  DOCS_PACKAGES := .venvs/docs/.packages
  LINT_BIN := .venvs/lint/bin
  LINT_PACKAGES := .venvs/lint/.packages
  DIST := .venvs/dist-$(shell $(PYTHON) -c "import sys; print(sys.implementation.cache_tag)")
  DIST_BIN := $(CURDIR)/$(DIST)/bin
  DIST_PACKAGES := $(DIST)/.packages
endif

# The Python code runs from the checkout. Only the launcher comes from the installed copy.
IN_CHECKOUT := PYTHONPATH="$(RUN_PATH)$${PYTHONPATH:+:$$PYTHONPATH}" $(RUN_PYTHON)
NATIVE_SOURCES = $(shell find csrc tests -type f | grep -E '\.(cc|cpp|h|hpp|cu|cuh)$$')

.PHONY: demo test launcher docs lint dist clean

demo: launcher
	$(IN_CHECKOUT) -m diffqr demo

test: launcher
	$(IN_CHECKOUT) -m pytest -n auto --maxprocesses 8 --dist worksteal $(WITHOUT_GPU) $(ARGS)

launcher: $(RUN)/.launcher

docs: $(DOCS_PACKAGES)
	$(DOCS_PYTHON) -m sphinx --fresh-env --fail-on-warning --quiet docs build/docs

lint: $(LINT_PACKAGES)
	$(LINT_BIN)/ruff check .
	$(LINT_BIN)/ruff format --check .
	$(LINT_BIN)/mypy
	$(LINT_BIN)/lint-imports --no-cache
	@$(LINT_BIN)/clang-format --dry-run --Werror $(NATIVE_SOURCES)

# From Python 3.12 on, the wheel has the stable ABI. auditwheel refuses one that lacks the core.
dist: $(DIST_PACKAGES)
	rm -rf build/dist
	$(DIST_BIN)/pyproject-build $(DIST_OPTIONS) -C wheel.py-api=cp312 --outdir build/dist
	PATH="$(DIST_BIN):$$PATH" auditwheel repair --wheel-dir dist build/dist/*.whl
	cp build/dist/*.tar.gz dist/
	$(DIST_BIN)/twine check --strict dist/*

clean:
	rm -rf .venvs

# $(call environment,ARGUMENTS) makes the target's folder a virtual environment with those packages.
define environment
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet "pip>=25.1"
	$(@D)/bin/python -m pip install $(1)
	touch $@
endef

.venvs/docs/.packages: pyproject.toml
	$(call environment,--group docs)

.venvs/lint/.packages: pyproject.toml
	$(call environment,--group lint)

.venvs/dist-%/.packages: pyproject.toml
	$(call environment,--group dist)

.venvs/run-$(DRIVER)/.packages: pyproject.toml
	$(call environment,--group test --group driver-$(DRIVER))

$(RUN)/.launcher: CMakeLists.txt $(wildcard csrc/launcher/* csrc/host/*.* csrc/host/*/*) $(RUN_PACKAGES)
	$(RUN_PYTHON) -m pip install --quiet $(INSTALL)
	touch $@
