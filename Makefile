PYTHON ?= python3
BIN := .venv/bin
UV := .venv-uv/bin/uv
EXTRAS := adk,agent-framework,langgraph,pydantic-ai,openai-agents,postgres,http
SYSTEM_TESTS := tests/replicas tests/robustness tests/deploy tests/polyglot tests/console tests/docs \
	tests/adk_rest tests/importing tests/live tests/endings tests/finding tests/developing tests/differential
STUBS_OUT ?= .
OUT = gen
OPTIONS =

.PHONY: docs serve setup test test-systems lint stubs stubs-for pins soak bench

serve: setup  ## Serve the example agents on SQLite
	$(BIN)/runcontrol serve examples/adk examples/plain.py:echo --http 127.0.0.1:8080 --log-content

setup: .venv/ready

test: setup
	$(BIN)/pytest -n 3 --dist loadgroup $(SYSTEM_TESTS:%=--ignore %)

test-systems: setup  ## The tests of replicas, faults, proxies, other languages, ADK's own API, live calls and operators' tools
	$(BIN)/pytest -n 3 --dist loadgroup $(SYSTEM_TESTS)

soak: setup  ## The long robustness trials: [SOAK="mixed --seed 7 --scale 0.1"]
	$(BIN)/python -m tests.robustness.soak $(SOAK)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/buf lint
	$(BIN)/buf breaking --against tests/released.binpb

# Stubs refuse a runtime older than their generator, so an old generator lives in its own environment.
stubs: .venv-stubs/ready
	mkdir -p $(STUBS_OUT)/client $(STUBS_OUT)/server
	PATH=.venv-stubs/bin:$$PATH python -m grpc_tools.protoc -Iprotos protos/runcontrol/v1/*.proto \
		--python_out=$(STUBS_OUT)/client --mypy_out=quiet:$(STUBS_OUT)/client
	PATH=.venv-stubs/bin:$$PATH python -m grpc_tools.protoc -Iprotos protos/runcontrol/v1/run_control.proto \
		--grpc_python_out=$(STUBS_OUT)/client --mypy_grpc_out=quiet:$(STUBS_OUT)/client
	PATH=.venv-stubs/bin:$$PATH python -m grpc_tools.protoc -Iprotos -Iserver server/runcontrol_server/stored/v1/*.proto \
		--python_out=$(STUBS_OUT)/server --mypy_out=quiet:$(STUBS_OUT)/server

stubs-for:  ## Stubs in any language that protoc has plugins for: PLUGINS="go go-grpc" [OUT=gen] [OPTIONS=a=b,c=d]
	$(if $(PLUGINS),,$(error name protoc's plugins, as in PLUGINS="go go-grpc"))
	mkdir -p $(OUT)
	protoc -Iprotos $(foreach plugin,$(PLUGINS),--$(plugin)_out=$(OPTIONS):$(OUT)) protos/runcontrol/v1/*.proto

docs: setup  ## Generate docs/api.md from the protos
	$(BIN)/buf build protos --as-file-descriptor-set -o - | $(BIN)/python docs/generate_api.py > docs/api.md

bench: setup  ## Run the benchmarks that ARGS names, or all of them
	$(BIN)/python -m bench $(ARGS)

pins: $(UV)  ## Resolve requirements/dev.txt again from pyproject.toml
	$(UV) pip compile -q pyproject.toml --all-extras --group dev --universal --python-version 3.11 \
		--no-header --no-annotate -o requirements/dev.txt

$(UV):
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/pip install -q uv==0.14.0

.venv/ready: pyproject.toml requirements/dev.txt $(wildcard protos/runcontrol/v1/*.proto) | $(UV)
	$(UV) venv -q --allow-existing --python .venv-uv/bin/python .venv
	$(UV) pip install -q --compile-bytecode --python .venv -r requirements/dev.txt -e '.[$(EXTRAS)]'
	touch $@

.venv-stubs/ready: requirements/stubs.txt | $(UV)
	$(UV) venv -q --allow-existing --python .venv-uv/bin/python .venv-stubs
	$(UV) pip install -q --python .venv-stubs -r requirements/stubs.txt
	touch $@
