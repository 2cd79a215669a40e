"""Beside a trainer: GRPO's generation phase against the `generate` call that TRL makes, and sleep and wake."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import modeling
from benchmarks.measure import Figure, free_memory, random_tokens, wall_seconds
from benchmarks.shapes import LLAMA_8B, QWEN3_06B

PROMPTS, SAMPLES, PROMPT_TOKENS, NEW_TOKENS = 32, 8, 128, 128


def _trainers_model(shape: Mapping[str, Any], device: str) -> Any:
    with torch.device(device):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape)).eval()


def rollouts(shape: Mapping[str, Any], device: str, new_tokens: int = NEW_TOKENS) -> Iterator[Figure]:
    """Both sides sample `new_tokens` at temperature 1 with no truncation, as GRPO does by default. No EOS ends them."""
    model, lm = _trainers_model(shape, device), modeling.from_config(shape, device=device, memory_fraction=0.3)
    model.generation_config.eos_token_id = None

    def prompts() -> list[list[int]]:
        return [random_tokens(PROMPT_TOKENS, shape["vocab_size"]) for _ in range(PROMPTS)]

    def roll_out_peer(count: int = new_tokens) -> None:
        ids = torch.tensor(prompts(), device=device).repeat_interleave(SAMPLES, 0)
        sampling = {"do_sample": True, "top_k": 0, "max_new_tokens": count, "disable_compile": True}
        assert model.generate(ids, attention_mask=torch.ones_like(ids), **sampling).shape[1] == PROMPT_TOKENS + count

    def roll_out(sleeps: bool = False) -> None:
        lm.wake()
        lm.update_weights(model.state_dict())
        sampling = {"temperature": 1.0, "logprobs": True, "logprobs_mode": "processed", "ignore_eos": True}
        lm.complete(prompts(), n=SAMPLES, max_new_tokens=new_tokens, **sampling)
        if sleeps:
            lm.sleep(keep_weights=False)

    roll_out_peer(2)
    roll_out()
    work = f"{PROMPTS} prompts of {PROMPT_TOKENS} tokens, {SAMPLES} samples of {new_tokens}"
    baseline, seconds = wall_seconds(roll_out_peer), wall_seconds(roll_out)
    yield Figure("GRPO generation, transformers", baseline, "s", lower_is_better=True, note=work)
    yield Figure("GRPO generation, with weight sync", seconds, "s", lower_is_better=True)
    yield Figure("GRPO generation, speed-up", baseline / seconds, "times", target=10)
    lm.sleep(keep_weights=False)
    yield Figure(
        "The same, with wake and sleep",
        wall_seconds(lambda: roll_out(sleeps=True)),
        "s",
        lower_is_better=True,
    )
    lm.close()


def _reserved() -> int:
    free_memory()
    return torch.cuda.memory_reserved()


def sleeping(shape: Mapping[str, Any], device: str) -> Iterator[Figure]:
    weights = _trainers_model(shape, device).state_dict()
    before, lm = _reserved(), modeling.from_config(shape, device=device)

    def answer() -> None:
        lm.complete([[10, 11, 12]], max_new_tokens=2, ignore_eos=True)

    def wake() -> None:
        lm.wake()
        lm.update_weights(weights)

    answer()
    yield Figure("Sleep, dropping the weights", wall_seconds(lambda: lm.sleep(False)), "s", lower_is_better=True)
    held = (torch.cuda.memory_reserved() - before) / 2**30
    yield Figure("Held while asleep", held, "GiB", target=1, lower_is_better=True, note="by torch's allocator")
    yield Figure("Wake and a full update from the GPU", wall_seconds(wake), "s", target=1, lower_is_better=True)
    yield Figure("The first two tokens after that", wall_seconds(answer), "s", lower_is_better=True)
    lm.close()


def run() -> Iterator[Figure]:
    yield from rollouts(QWEN3_06B, "cuda")
    yield from sleeping(LLAMA_8B, "cuda")
