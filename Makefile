PYTHON ?= python3
BIN := .venv/bin
JOBS ?= 12
FLOOR := transformers==5.17.0
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: run docs test test-slow test-floor test-gpu test-cards test-vllm test-sglang lint

run: .venv/installed
	@$(BIN)/modeling generate $(MODEL) "What is the capital of France?"

test: .venv/installed
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: .venv/installed .venv-speculators/installed .venv-vllm/installed test-floor
	$(BIN)/pytest -q -n 2 --dist loadgroup --no-loadscope-reorder -m "slow and not host"

# What leans most on transformers, on the oldest release that is supported. Its huggingface-hub has no pytest plug-in.
test-floor: .venv-floor/installed
	PYTHONPATH=$(CURDIR)/.venv-floor $(BIN)/pytest -q -n 2 -p no:huggingface_hub -m "not slow" tests/fallback \
		tests/api/test_transformers_calls.py tests/api/test_images.py tests/loading/test_as_transformers_loads.py \
		tests/models/test_families.py

# Uses the Python that is active, with the machine's own build of torch, and needs no network.
test-gpu:
	$(PYTHON) -c "import sys, torch; sys.exit(not torch.cuda.is_available() and 'There is no CUDA device.')"
	HF_HUB_OFFLINE=1 $(PYTHON) -m pytest -q -n $(JOBS) -k "gpu or kernels" -m "gpu or not slow"

test-vllm: .venv/installed .venv-vllm/installed .venv-vllm-current/installed
	$(BIN)/pytest -q tests/integrations/test_vllm.py

test-sglang: .venv/installed .venv-sglang/installed
	$(BIN)/pytest -q tests/integrations/test_sglang.py

# Compiles every kernel for every GPU, under the oldest and the newest Triton. It needs no GPU, and `-j` helps.
TRITONS := 3.6.0 3.9.0
CARDS := sm80 sm86 sm89 sm90 sm100 sm120 gfx942
test-cards: $(foreach triton,$(TRITONS),$(CARDS:%=compile/$(triton)/%))

compile/%: $(TRITONS:%=.venv-triton/%/triton)
	PYTHONPATH=.venv-triton/$(*D) $(BIN)/python -m tests.support.cards $(*F)

.PRECIOUS: .venv-triton/%/triton
.venv-triton/%/triton: | .venv/installed
	$(BIN)/pip install -q --no-deps --target $(@D) triton==$*

docs: .venv/installed
	$(BIN)/python -m docs.make_reference
	$(BIN)/python -m docs.make_type_tables

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[test,lint]"
	touch $@

.venv-floor/installed: .venv/installed
	$(BIN)/pip install -q --upgrade --target $(@D) --no-deps $(FLOOR) huggingface-hub==1.33.0 tokenizers==0.23.2
	touch $@

# The tests train a drafter with it. It asks for torchvision and an older datasets, and works without.
.venv-speculators/installed: .venv/installed
	$(BIN)/pip install -q --upgrade --target $(@D) -c constraints.txt loguru openai pydantic-settings
	$(BIN)/pip install -q --upgrade --target $(@D) --no-deps speculators==0.9.0 hs-connectors==0.9.0
	touch $@

# vLLM 0.31 takes no later transformers.
.venv-vllm/installed: INSTALL = install_vllm.py 0.31.0 $(FLOOR)
.venv-vllm-current/installed: INSTALL = install_vllm.py 0.36.0
.venv-sglang/installed: INSTALL = install_sglang.py 1.0.1
.venv-%/installed: pyproject.toml constraints.txt $(wildcard tests/integrations/install_*.py)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python tests/integrations/$(INSTALL)
	touch $@
