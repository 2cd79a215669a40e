"""Published checkpoints. MODELING_TEST_CHECKPOINT names a local folder to test on a GPU that has no network."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import is_offline_mode, try_to_load_from_cache

import modeling
from tests.support.agreement import assert_agrees, assert_close
from tests.support.setups import GPU_FLOAT32, GPU_HALF
from tests.support.tiny import Tiny, load_oracle

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA = "EleutherAI/pythia-70m"
TEXTS = ["The capital of France is", "Once upon a time, in a land far away, there lived a", "def fibonacci(n):"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "code"),
    [(SMOL, "native"), ("openai-community/gpt2", "native"), (PYTHIA, "native"), (PYTHIA, "transformers")],
)
def test_float32_equals_transformers(name, code):
    real, expected = Tiny(name, load_oracle(name)), None
    for chunk in (8192, 3):
        with modeling.from_pretrained(name, device="cpu", chunk_tokens=chunk, implementation=code) as lm:
            prompts = [lm.tokenizer(text).input_ids for text in TEXTS]
            expected = expected or [real.greedy(prompt, 12) for prompt in prompts]
            for _ in ("cold", "from the cache"):
                assert [out.token_ids for out in lm.complete(TEXTS, max_new_tokens=12, ignore_eos=True)] == expected
            assert lm.stats.reused_tokens >= sum(map(len, prompts)) - len(prompts)
            # The bound is for a tiny model's logits, which reach about 5. These reach 40 and 150.
            exact = real.logits(prompts[1])
            assert_close(lm(torch.tensor([prompts[1]])).logits[0], exact, bound=1e-4 * exact.abs().max() / 10)


@pytest.mark.slow
def test_command_answers_in_little_memory():
    script = (
        "import re, sys; from modeling.cli import main; main(sys.argv[1:]);"
        "print(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])"
    )
    command = [sys.executable, "-c", script, "generate", SMOL, "What is the capital of France?", "--device", "cpu"]
    *answer, peak_kib = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "Paris" in answer[0]
    assert int(peak_kib) < 1.5 * 2**20


@pytest.mark.parametrize("setup", [GPU_FLOAT32, *GPU_HALF])
def test_on_the_gpu(setup):
    name = os.environ.get("MODELING_TEST_CHECKPOINT", SMOL)
    if is_offline_mode() and not (os.path.isdir(name) or isinstance(try_to_load_from_cache(name, "config.json"), str)):
        pytest.skip(f"{name} is not in the cache, and the hub is off. Set MODELING_TEST_CHECKPOINT to a folder.")
    real = Tiny(Path(name) if os.path.isdir(name) else name, load_oracle(name))
    assert_agrees(real, setup, length=300, chunk=96, steps=40, bound=1e-5 * real.logits(range(100)).abs().max())
