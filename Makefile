PYTHON ?= python3
BIN := .venv/bin
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct

.PHONY: run test test-slow test-cards test-vllm test-sglang lint

run: .venv/installed
	@$(BIN)/modeling generate $(MODEL) "What is the capital of France?"

test: .venv/installed
	$(BIN)/pytest -q -n 2 -m "not slow"

test-slow: .venv/installed .venv-vllm/installed
	$(BIN)/pytest -q -n 2 --dist loadfile -m "slow and not host"

test-vllm: .venv/installed .venv-vllm/installed .venv-vllm-current/installed
	$(BIN)/pytest -q tests/integrations/test_vllm.py

test-sglang: .venv/installed .venv-sglang/installed
	$(BIN)/pytest -q tests/integrations/test_sglang.py

# Compiles every kernel for every card, under the oldest and the newest Triton. It needs no GPU, and `-j` helps.
TRITONS := 3.6.0 3.9.0
CARDS := sm80 sm86 sm89 sm90 sm100 sm120 gfx942
test-cards: $(foreach triton,$(TRITONS),$(CARDS:%=compile/$(triton)/%))

compile/%: $(TRITONS:%=.venv-triton/%/triton)
	PYTHONPATH=.venv-triton/$(*D) $(BIN)/python -m tests.support.cards $(*F)

.PRECIOUS: .venv-triton/%/triton
.venv-triton/%/triton: | .venv/installed
	$(BIN)/pip install -q --no-deps --target $(@D) triton==$*

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[test,lint]"
	touch $@

.venv-vllm/installed: INSTALL = install_vllm.py 0.31.0 -c constraints.txt
.venv-vllm-current/installed: INSTALL = install_vllm.py 0.36.0
.venv-sglang/installed: INSTALL = install_sglang.py 1.0.1
.venv-%/installed: pyproject.toml constraints.txt $(wildcard tests/integrations/install_*.py)
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python tests/integrations/$(INSTALL)
	touch $@
