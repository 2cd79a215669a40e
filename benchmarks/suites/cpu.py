"""SmolLM2-135M's shape in float32 on the CPU, beside transformers' `generate` in the same run. Best of three each."""

import random
from collections.abc import Iterator

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import modeling
from benchmarks.measure import Figure, random_tokens, wall_seconds
from benchmarks.shapes import SMOLLM2_135M

CASES = {
    "CPU, one request": ([64], 64, 1.3),
    "CPU, 32 requests of 16-256": (random.Random(0).choices(range(16, 257), k=32), 64, 2.0),
}
"""Prompt lengths, new tokens for each, and the speed-up that we aim for."""


def _rates(lm: modeling.LanguageModel, peer: torch.nn.Module, lengths: list[int], new: int) -> tuple[float, float]:
    prompts = [random_tokens(length, lm.model.vocab_size) for length in lengths]
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(p) for p in prompts], batch_first=True, padding_side="left")
    settings = {"max_new_tokens": new, "min_new_tokens": new, "do_sample": False, "pad_token_id": 0}
    seconds = wall_seconds(lambda: lm.complete(prompts, max_new_tokens=new, ignore_eos=True))
    peer_seconds = wall_seconds(lambda: peer.generate(ids, attention_mask=(ids != 0).long(), **settings))
    return len(lengths) * new / seconds, len(lengths) * new / peer_seconds


def run() -> Iterator[Figure]:
    peer = AutoModelForCausalLM.from_config(AutoConfig.for_model(**SMOLLM2_135M), dtype=torch.float32).eval()
    with modeling.from_config(SMOLLM2_135M, device="cpu") as lm:
        for name, (lengths, new, speed_up) in CASES.items():
            rate, peer_rate = map(max, zip(*(_rates(lm, peer, lengths, new) for _ in range(3)), strict=True))
            note = f"{rate / peer_rate:.2f} times transformers' {peer_rate:.1f}, on {torch.get_num_threads()} threads"
            yield Figure(name, rate, "tok/s", target=speed_up * peer_rate, note=note)
