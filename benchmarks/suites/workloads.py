"""Whole calls of `complete`, prefill included, after a warm-up on other prompts: random ids, greedy, EOS ignored."""

import random
from collections.abc import Callable, Iterator

import modeling
from benchmarks.measure import Figure, ceilings, random_tokens, wall_seconds
from benchmarks.shapes import GEMMA2_9B, LLAMA_1B, LLAMA_8B, QWEN3_8B, Limits

# Tokens a second on the peers' card: mini-SGLang, the limit, and our target.
PEERS = {
    "latency, 8B": (201, 284, 250),
    "latency, 1B": (765, 1730, 1200),
    "throughput, 8B": (9170, 10900, 10000),
    "throughput, 1B": (22000, 63000, 44000),
    "few-shot, 8B": (8400, 19800, 16000),
}
REQUESTS = 256
NEW = 256


def tokens_per_second(lm: modeling.LanguageModel, make: Callable[[], list[list[int]]], new: int) -> float:
    lm.complete(make(), max_new_tokens=min(new, 24), ignore_eos=True)
    prompts = make()
    return len(prompts) * new / wall_seconds(lambda: lm.complete(prompts, max_new_tokens=new, ignore_eos=True))


def latency_rate(lm: modeling.LanguageModel) -> float:
    """One prompt of 128, and 256 out."""
    return tokens_per_second(lm, lambda: [random_tokens(128, lm.model.vocab_size)], NEW)


def latency(lm: modeling.LanguageModel) -> tuple[float, float]:
    """Like the other workloads, it returns the rate and its limit."""
    return latency_rate(lm), 1 / Limits(lm).one_token()


def prompt_lengths() -> list[int]:
    """Those of the peers' script, which draws each length and then its tokens: 149,918 in all."""
    draws = random.Random(0)
    return [len([draws.randrange(10, 128256) for _ in range(draws.randint(100, 1024))]) for _ in range(REQUESTS)]


def throughput_rate(lm: modeling.LanguageModel) -> float:
    """256 prompts of 100 to 1,024, and 256 out each."""
    lengths = prompt_lengths()
    return tokens_per_second(lm, lambda: [random_tokens(n, lm.model.vocab_size) for n in lengths], NEW)


def throughput(lm: modeling.LanguageModel) -> tuple[float, float]:
    lengths, limits = prompt_lengths(), Limits(lm)
    reads = sum(length + step for length in lengths for step in range(1, NEW))
    return throughput_rate(lm), REQUESTS * NEW / _least_seconds(limits, sum(lengths), NEW, reads)


def few_shot(lm: modeling.LanguageModel) -> tuple[float, float]:
    """256 prompts of 100 after one prefix of 2,048, and 128 out each."""
    prefix, own, new = 2048, 100, 128

    def make() -> list[list[int]]:
        shots = random_tokens(prefix, lm.model.vocab_size)
        return [shots + random_tokens(own, lm.model.vocab_size) for _ in range(REQUESTS)]

    rate = tokens_per_second(lm, make, new)
    reads = sum(prefix + REQUESTS * (own + step) for step in range(1, new))
    return rate, REQUESTS * new / _least_seconds(Limits(lm), prefix + REQUESTS * own, new, reads)


def _least_seconds(limits: Limits, prompt_tokens: int, new: int, reads: int) -> float:
    decoding = limits.layers(REQUESTS * (new - 1), REQUESTS) + limits.head(REQUESTS * new, REQUESTS)
    return limits.layers(prompt_tokens) + decoding + limits.cache_reads(reads)


def _beside_peer(name: str, rate: float, limit: float) -> Figure:
    peer, peer_limit, target = PEERS[name]
    note = f"mini-SGLang on an H200: {peer:,}, {peer / peer_limit:.1%}"
    return Figure(
        name, rate, "tok/s", limit, target if "H200" in ceilings().card else limit * target / peer_limit, note=note
    )


def run() -> Iterator[Figure]:
    ceilings()
    with modeling.from_config(LLAMA_8B) as lm:
        yield (llama := _beside_peer("latency, 8B", *latency(lm)))
        yield _beside_peer("throughput, 8B", *throughput(lm))
        yield _beside_peer("few-shot, 8B", *few_shot(lm))
    with modeling.from_config(LLAMA_1B) as lm:
        yield _beside_peer("latency, 1B", *latency(lm))
        yield _beside_peer("throughput, 1B", *throughput(lm))
    for name, shape in (("Qwen3-8B", QWEN3_8B), ("gemma-2-9b", GEMMA2_9B)):
        with modeling.from_config(shape) as lm:
            rate, limit = latency(lm)
        yield Figure(
            f"latency, {name}", rate, "tok/s", limit, limit * (llama.share - 0.05), note="within 5 points of the 8B"
        )
