"""The host's books at scale, with a tiny model on the CPU: memory over 100,000 requests, and time a scored pair."""

import time
from collections.abc import Iterator

import psutil

import modeling
from benchmarks.measure import Figure, random_tokens

VOCABULARY = 256
TINY = {"model_type": "llama", "vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 32}
TINY |= {"num_hidden_layers": 1, "num_attention_heads": 2}


def _seconds_a_pair(lm: modeling.LanguageModel, count: int) -> float:
    shots = random_tokens(32, VOCABULARY)
    questions = (shots + random_tokens(8, VOCABULARY) for _ in range(count // 4))
    pairs = [(question, random_tokens(3, VOCABULARY)) for question in questions for _ in range(4)]
    start = time.process_time()
    lm.score(pairs)
    return (time.process_time() - start) / count


def run() -> Iterator[Figure]:
    with modeling.from_config(TINY, device="cpu", max_cache_tokens=4096) as lm:
        resident = []
        for _ in range(100):
            lm.complete([random_tokens(12, VOCABULARY) for _ in range(1000)], max_new_tokens=3, ignore_eos=True)
            resident.append(psutil.Process().memory_info().rss / 2**20)
        growth, note = resident[-1] - resident[9], f"of {resident[9]:,.0f} MiB, on a pool of 4,096 tokens"
        yield Figure("growth from request 10,000 to 100,000", growth, "MiB", target=16, lower_is_better=True, note=note)

        few, many = _seconds_a_pair(lm, 10_000), _seconds_a_pair(lm, 100_000)
        note = f"{many * 1e6:.0f} us against {few * 1e6:.0f} us of processor time"
        yield Figure(
            "time a pair at 100,000, over that at 10,000",
            many / few,
            "times",
            target=1.2,
            lower_is_better=True,
            note=note,
        )
