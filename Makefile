PYTHON ?= python3
# More than a small machine has cores, since many tests wait.
WORKERS ?= 4
# What `make coverage` measures.
TIERS ?= test test-slow test-docker test-long test-kubernetes
# For `make fuzz`.
SEED ?= 1
BIN := .venv/bin
READY := .venv/.ready
FRAMEWORKS := .tools/frameworks
EXAMPLES := .tools/examples
DEEPAGENTS_CODE := .tools/deepagents-code
WITH_dev := --extra all --extra conformance --group dev
WITH_deepagents-code := --extra deepagents --group deepagents-code
PYTHON_deepagents-code := $$(scripts/find-python 3.12)
WITH_examples := --group examples
WITH_frameworks := --group frameworks \
	$(addprefix --extra ,adk conformance deepagents dspy fastmcp inspect-ai mcp openai-agents pydantic-ai)
RUNNER := $(BIN)/python
PIN := $(BIN)/uv pip compile --quiet pyproject.toml --no-header --no-annotate
PYTEST_OPTIONS = --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder --durations 10 \
	--junitxml reports/$@.xml $(PYTEST_ARGS)
# Where pytest may not cache the tests that it has rewritten, each worker of each run rewrites them again.
PYTEST = PYTHONDONTWRITEBYTECODE= $(RUNNER) -m pytest $(PYTEST_OPTIONS)

.PHONY: compiled demo test test-slow test-docker test-long test-kubernetes test-frameworks test-oldest test-newest test-all \
	coverage lint mypy-frameworks mypy-linux mypy-win32 mypy-darwin bench bench-kubernetes faults fuzz stubs dist constraints

# Sandgate alone, since the development tools take a gigabyte.
demo: $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --editable .
	$(BIN)/python examples/demo.py

# Tests start hundreds of processes, and where Python may not write bytecode each would compile the source.
compiled: $(READY)
	$(BIN)/python -m compileall -q client conformance executor_server proto sandbox_images

# tests/tiers.py says which test is in which tier.
test: compiled
	$(PYTEST) --tier quick

test-slow: compiled
	$(PYTEST) --tier slow

test-docker: compiled
	$(PYTEST) --tier docker

test-long: compiled $(EXAMPLES)/.ready $(DEEPAGENTS_CODE)/.ready
	$(PYTEST) --tier long

test-kubernetes: compiled
	scripts/kubernetes-cluster run env $(PYTEST) --tier kubernetes

test-frameworks: RUNNER := $(FRAMEWORKS)/bin/python
test-frameworks: compiled $(FRAMEWORKS)/.ready
	$(PYTEST) --tier frameworks tests/frameworks

# A short set, on the oldest Python with the lowest dependencies, and on the newest.
test-oldest test-newest: test-%: $(BIN)/uv
	scripts/test-versions $* $(PYTEST_OPTIONS)

# Arguments choose among the tests that .venv can run.
test-all: compiled $(if $(PYTEST_ARGS),,test-frameworks $(EXAMPLES)/.ready $(DEEPAGENTS_CODE)/.ready)
	$(PYTEST) --every-case

fuzz: compiled
	$(PYTEST) tests/properties --hypothesis-profile fuzz --hypothesis-seed $(SEED)

coverage: compiled
	$(BIN)/coverage erase
	$(MAKE) $(TIERS) RUNNER="$(BIN)/coverage run"
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory --jobs 3 --output-sync --keep-going mypy-linux mypy-win32 mypy-darwin
	$(BIN)/lint-imports --no-logo

mypy-linux: $(READY)
	$(BIN)/mypy --platform linux

# The guest never runs on these systems. mypy empties a cache that was made for another one.
mypy-win32 mypy-darwin: mypy-%: $(READY)
	$(BIN)/mypy --platform $* --cache-dir .mypy_cache/$* -p executor_api -p sandgate -p executor_server

mypy-frameworks: $(FRAMEWORKS)/.ready
	$(FRAMEWORKS)/bin/mypy --cache-dir .mypy_cache/frameworks --follow-imports silent \
		$(filter-out client/sandgate/adapters/smolagents/%,$(wildcard client/sandgate/adapters/*/*.py))

# bench and faults need a Docker engine, such as the one that scripts/docker-engine starts.
bench: compiled
	$(BIN)/python -m benchmarks.compare --chart docs/benchmarks.svg
	$(BIN)/python -m benchmarks.costs
	$(BIN)/python -m benchmarks.scale
	$(BIN)/python -m benchmarks.native
	$(BIN)/python -m benchmarks.files
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.tools
	$(BIN)/python -m benchmarks.checkpoints
	$(BIN)/python -m benchmarks.fairness
	$(BIN)/python -m benchmarks.refusals
	$(BIN)/python -m benchmarks.distance
	$(BIN)/python -m benchmarks.console

faults: compiled
	$(BIN)/python -m tests.faults.fault_run

bench-kubernetes: compiled
	scripts/kubernetes-cluster run $(BIN)/python -m benchmarks.kubernetes

stubs: | $(READY)
	scripts/stubs

dist: $(BIN)/uv
	$(BIN)/uv build --wheel --out-dir dist .
	$(BIN)/uv build --wheel --out-dir dist deploy/client

constraints: $(BIN)/uv
	$(PIN) $(WITH_dev) --python-version 3.11 --universal --output-file constraints.txt
	$(PIN) $(WITH_frameworks) --python-version 3.11 --output-file tests/constraints/frameworks.txt
	$(PIN) $(WITH_examples) --python-version 3.11 --output-file tests/constraints/examples.txt
	$(PIN) $(WITH_deepagents-code) --python-version 3.12 --output-file tests/constraints/deepagents-code.txt

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt uv

$(READY): pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --constraint constraints.txt --compile-bytecode \
		--editable . --requirements pyproject.toml $(WITH_dev)
	touch $@

.tools/%/.ready: pyproject.toml tests/constraints/%.txt | $(BIN)/uv
	python=$(or $(PYTHON_$*),$(BIN)/python) && \
		$(BIN)/uv venv --quiet --allow-existing --no-project --python "$$python" $(@D)
	$(BIN)/uv pip install --quiet --python $(@D) --constraint tests/constraints/$*.txt \
		--editable . --requirements pyproject.toml $(WITH_$*)
	touch $@
