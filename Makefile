SHELL := bash
.DEFAULT_GOAL := help

BIN := .venvs/transformers/bin
PYTEST := $(BIN)/pytest
WITH_UV := source scripts/uv.sh && ensure_uv &&
ENGINES := vllm sglang
# An old generator, as its stubs import under every later protobuf that an engine may pin.
PROTOC := uv tool run --quiet --from grpcio-tools==1.76.0 python -m grpc_tools.protoc
INSTALL_INPUTS := install.sh pyproject.toml setup.py backends/transformers/requirements.txt \
	$(wildcard backends/transformers/native/csrc/*)
INSTALLED := .venvs/transformers/.installed
DEV := .venvs/transformers/.installed-dev
# Names as plain as these are often set for other reasons, so they count only as make's arguments.
argument = $(if $(filter command line,$(origin $1)),$(if $($1),$2 '$($1)'))
PACKAGE_ARGS := $(ENGINE) $(call argument,VARIANT,--variant) $(call argument,NAME,--name)

export HF_HUB_DISABLE_TELEMETRY := 1
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help demo dev models test test-long test-slow test-packaging coverage engine-envs test-engines \
	test-engines-quick test-fleet test-clients test-agents check-vllm check-llama-cpp lint proto check-proto \
	check-gpu bench soak wheel package image gallery

help: ## List the targets
	@grep -E '^[a-z-]+:.*## ' Makefile | sed -E 's/:.*## /\t/' | expand -t 16

demo: $(INSTALLED) ## Install, then stream a tool call round trip from a real model
	$(BIN)/python examples/demo.py

dev: $(DEV) ## Install, with the tools for tests and linting

models: $(DEV) ## Download the models that most tests share
	$(BIN)/python -m tests.checkpoints

test: $(DEV) ## Install, then run the tests on the embedded engine
	$(PYTEST) $(ARGS)

test-long: $(DEV) ## Run the tests that are too long for `make test`
	$(PYTEST) -m 'long and not (engines or slow)' $(ARGS)

test-packaging: $(DEV) ## Install the wheel and build the packages, and serve a model from each
	$(WITH_UV) $(PYTEST) -m packaging --timeout 1800 $(ARGS)

coverage: $(DEV) ## Run the tests of `make test`, and print their branch coverage
	rm -rf build/coverage
	$(BIN)/coverage run -m pytest $(ARGS)
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report

test-slow: $(DEV) engine-envs ## Run the slowest tests: further models, a soak and the fuzzers
	$(PYTEST) -m slow $(ARGS)
	for engine in $(ENGINES); do $(PYTEST) tests/conformance -m slow --engine $$engine || exit; done

engine-envs: ## Build CPU test environments for vLLM and SGLang, unless they are installed
	$(WITH_UV) for engine in $(ENGINES); do \
		[[ -e .venvs/$$engine ]] && continue; \
		tests/backends/$$engine/build-env.sh .venvs/$$engine || exit; \
		touch .venvs/$$engine/test-build; \
	done

test-engines-quick: $(DEV) engine-envs ## Run the conformance tests of one model on vLLM and SGLang
	for engine in $(ENGINES); do $(PYTEST) tests/conformance --engine $$engine $(ARGS) || exit; done

test-engines: $(DEV) engine-envs ## Run the conformance suite on vLLM and SGLang (ENGINES=vllm for one)
	for engine in $(ENGINES); do $(PYTEST) tests/conformance -m 'not slow' --engine $$engine $(ARGS) || exit; done
ifeq ($(origin ENGINES),file)
	$(PYTEST) -m 'engines and not slow' $(ARGS)
endif

test-fleet: models engine-envs ## Run vLLM and SGLang on several ranks, nodes and workers (needs libibverbs1)
	tests/fleet/isolated.sh $(PYTEST) -m fleet $(ARGS)

test-clients: $(DEV) ## Run agent frameworks and lm-eval against a real model (needs Node.js 22)
	$(WITH_UV) tests/clients/build-env.sh .venvs/clients
	.venvs/clients/bin/python -m pytest tests/clients/check_*.py $(ARGS)

test-agents: $(DEV) ## Run five coding agents against the server (needs Node.js 22)
	$(WITH_UV) tests/agents/build-env.sh .venvs/agents
	$(PYTEST) tests/agents/check_agents.py $(ARGS)

check-llama-cpp: $(DEV) ## Check GGUF against llama.cpp's converter and its logits (compiles llama.cpp)
	$(WITH_UV) benchmarks/peers/build-env.sh .venvs/peers
	$(PYTEST) tests/llama_cpp/check_*.py $(ARGS)

check-vllm: $(DEV) ## Check the adapter against the classes of the pinned official vLLM
	$(WITH_UV) tests/backends/vllm/check-official.sh

check-gpu: $(if $(PYTHON),,$(INSTALLED)) ## Check and time the embedded engine on a GPU (PYTHON=python3 installs nothing)
	path=$$(mktemp -d) && trap 'rm -r "$$path"' EXIT && ln -s "$$PWD" "$$path/enginebay" && \
		HF_HUB_OFFLINE=1 PYTHONPATH="$$path:$$PYTHONPATH" $(or $(PYTHON),$(BIN)/python) -m tests.programs.check_gpu $(ARGS)

lint: $(DEV) ## Run ruff on all code and pyright on the source
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/pyright

proto: ## Regenerate the protobuf stubs
	$(WITH_UV) $(PROTOC) -I . --python_out services/localai --pyi_out services/localai backend.proto
	$(WITH_UV) $(PROTOC) -I . --python_out . --pyi_out . services/completion/completion.proto

check-proto: proto ## Fail if the committed stubs are stale
	git diff --exit-code -- '*_pb2.py' '*_pb2.pyi'

bench: $(DEV) ## Run the comparisons in docs/performance.md (ARGS names some)
	$(WITH_UV) benchmarks/peers/build-env.sh .venvs/peers
	$(BIN)/python -m benchmarks $(ARGS)

soak: $(DEV) ## Run 100,000 mixed requests on the scripted engine, then 20 minutes on a real one
	$(BIN)/python -m tests.programs.soak --engine scripted --requests 100000
	$(BIN)/python -m tests.programs.soak --engine transformers --minutes 20

wheel: ## Build the wheel and the source archive, in dist/
	$(WITH_UV) uv build --python "$$(find_python)"

package: ## Build a self-contained directory for `local-ai backends install` (ENGINE=, VARIANT=, NAME=)
	scripts/package.sh $(PACKAGE_ARGS)

image: ## The same, and an OCI archive of it for `local-ai backends install ocifile://...`
	scripts/package.sh $(PACKAGE_ARGS) --image

gallery: ## Write dist/gallery.yaml, LocalAI's index of the images in REPOSITORY=HOST/PATH
	source scripts/uv.sh && "$$(find_python)" -m scripts.gallery '$(REPOSITORY)' dist/gallery.yaml

$(INSTALLED): $(INSTALL_INPUTS)
	./install.sh
	@touch $@

$(DEV): $(INSTALL_INPUTS)
	./install.sh --dev
	@touch $@ $(INSTALLED)
