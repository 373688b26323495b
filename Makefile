# Every target works in the active virtual environment, or else in .venv, and installs what it needs there.
VENV ?= $(or $(VIRTUAL_ENV),$(CURDIR)/.venv)
export PYTHON := $(VENV)/bin/python
INSTALL := $(PYTHON) -m pip install --quiet --no-compile
UV := $(VENV)/bin/uv
INSTALL_WITH_UV := $(UV) --quiet pip install --python $(PYTHON)
PYTEST := $(PYTHON) -m pytest --numprocesses=auto --maxprocesses=4 --dist=loadfile --no-loadscope-reorder
NATIVE := CMakeLists.txt $(shell find server/restride_server/kernel/native -type f)
BUILT := $(VENV)/.restride-built
DEVELOPMENT := $(VENV)/.restride-development
BENCH ?= relayout remote admission prepare convert planning compare quantize checkpoints s3_sources store following model_files fill startup

.PHONY: setup setup-dev demo test lint bench protos check-protos snapshot sanitize check-arm check-caffe2 \
	check-client check-fillers check-large check-models check-ports check-slow check-vllm fuzz image wheel check-wheel docs

setup: $(BUILT)

setup-dev: $(DEVELOPMENT)

demo:
	@$(PYTHON) -c "import restride_server.kernel" 2> /dev/null || $(MAKE) --no-print-directory setup
	@$(PYTHON) $(if $(MODEL),examples/round_trip.py "$(MODEL)",examples/demo.py)

test: $(DEVELOPMENT)
	$(PYTEST) $(TESTS)

lint: $(DEVELOPMENT)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(VENV)/bin/lint-imports --no-cache
	$(PYTHON) -m mypy

bench: $(DEVELOPMENT)
	$(INSTALL) matplotlib opencv-python-headless pyarrow
	set -e; for name in $(BENCH); do $(PYTHON) -m benchmarks.$$name; done

protos: $(PYTHON)
	scripts/generate-stubs.sh

check-protos: $(PYTHON)
	set -e; fresh=$$(mktemp -d); trap 'rm -rf "$$fresh"' EXIT; scripts/generate-stubs.sh "$$fresh"; \
	for stub in $$(cd "$$fresh" && find . -type f); do cmp "$$fresh/$$stub" "client/$$stub"; done

snapshot check-arm check-caffe2 check-vllm check-wheel sanitize: $(DEVELOPMENT)
	scripts/$@.sh

wheel: $(PYTHON)
	$(INSTALL) auditwheel patchelf uv
	scripts/build-wheel.sh

docs: | $(UV)
	$(INSTALL_WITH_UV) --requirement requirements-docs.txt
	$(PYTHON) -m mkdocs build --strict

check-client: check-client-oldest check-client-newest

check-client-%: $(DEVELOPMENT)
	scripts/check-client.sh $*

check-fillers: $(DEVELOPMENT)
	$(PYTHON) -m tests.fillers.check_backend_models

check-large: $(DEVELOPMENT)
	$(PYTHON) -m pytest tests/rpc/check_large.py tests/deploy/check_long_stream.py tests/deploy/check_frozen_replica.py

check-models: $(DEVELOPMENT)
	$(PYTEST) -m real_model $(TESTS)

check-slow: $(DEVELOPMENT)
	$(PYTEST) -m slow $(TESTS)

check-ports: $(DEVELOPMENT)
	$(PYTHON) -m pytest tests/ports -m ""

fuzz: $(DEVELOPMENT)
	$(INSTALL) atheris
	$(PYTHON) -m fuzz

image: $(DEVELOPMENT)
	scripts/check-image.sh

$(PYTHON):
	@echo "Making a virtual environment in $(VENV)."
	@python3 -m venv $(VENV)

$(UV): | $(PYTHON)
	$(INSTALL) uv

$(BUILT): pyproject.toml $(NATIVE) | $(PYTHON)
	@echo "Installing Restride and its dependencies. Compiling its C++ kernel takes a minute or two."
	@$(INSTALL) --editable .
	@touch $@
	@echo "Installed. To get the restride command, run: . $(VENV)/bin/activate"

# uv is several times faster, but ignores pip's settings, which may offer a build of torch without CUDA's gigabytes.
$(DEVELOPMENT): requirements-dev.txt $(BUILT) | $(UV)
	@echo "Installing torch, for the tests. It is a large download."
	@$(INSTALL) --no-deps $$(grep '^torch==' $<)
	@echo "Installing the tests' other libraries, from $<."
	@$(INSTALL_WITH_UV) --requirement $< --requirement pyproject.toml
	@touch $@
