PYTHON ?= python3
BIN := .venv/bin
PEERS := .venv-interop/bin
MODEL := HuggingFaceTB/SmolLM2-135M-Instruct

# `make bench-NAME` runs benchmarks/NAME.py. A benchmark joins the list of the environment that it needs.
BENCH := bench-pipeline bench-generation
BENCH_WITH_PEERS := bench-plans bench-containers

.PHONY: demo test test-interop lint bench $(BENCH) $(BENCH_WITH_PEERS)
# Benchmarks would disturb each other's timings.
.NOTPARALLEL:

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# The peers pin versions of their own. verl goes in without its requirements, most of which serve GPUs.
.venv-interop/installed: INSTALL := $(PEERS)/pip install --quiet --constraint constraints-interop.txt
.venv-interop/installed: pyproject.toml constraints-interop.txt
	$(PYTHON) -m venv .venv-interop
	$(INSTALL) torch
	$(INSTALL) --editable . pytest pytest-timeout hypothesis orjson tensordict transferqueue 'ray[default]' \
		omegaconf hydra-core codetiming pillow pandas datasets accelerate packaging
	$(INSTALL) --no-deps verl
	touch $@

demo: .venv/installed
	rm -rf runs/demo
	$(BIN)/tailrace rollout examples/prompts.jsonl --model $(MODEL) --out runs/demo \
		--engines 2 -n 4 --max-new-tokens 192

test: .venv/installed
	$(BIN)/pytest -q

test-interop: .venv-interop/installed
	$(PEERS)/pytest -q tests/interop tests/runs/test_shards.py --require-peers

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(BENCH_WITH_PEERS) $(BENCH)

$(BENCH): bench-%: .venv/installed
	$(BIN)/python benchmarks/$*.py

$(BENCH_WITH_PEERS): bench-%: .venv-interop/installed
	$(PEERS)/python benchmarks/$*.py
