"""vLLM's time for a round of DSpark on Qwen3-8B's shape: `python -m benchmarks.vllm_rounds REQUESTS...`."""

import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import vllm_peer
from benchmarks.measure import random_tokens
from benchmarks.shapes import DSPARK_8B

LONG, SHORT = 128, 16


def seconds(batches: Sequence[int]) -> dict[int, float]:
    return dict(zip(batches, vllm_peer.in_subprocess(__name__, *map(str, batches)), strict=True))


def load(**more: Any) -> Any:
    """Its dummy weights would make all drafts right, so it is told to accept none, as we do with ours."""
    folder = Path.home() / ".cache" / "modeling-benchmarks" / "dspark"
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(DSPARK_8B))
    drafter = {"method": "dspark", "model": str(folder), "num_speculative_tokens": DSPARK_8B["block_size"]}
    rejection = {"rejection_sample_method": "synthetic", "synthetic_acceptance_length": 1.0}
    return vllm_peer.load("qwen3-8b", speculative_config=drafter | rejection, **more)


def round_seconds(llm: Any, requests: int) -> float:
    """A call less a short one, each the better of two."""
    from vllm import SamplingParams

    def call(new: int) -> float:
        prompts = [{"prompt_token_ids": random_tokens(128, 40000)} for _ in range(requests)]
        start = time.perf_counter()
        llm.generate(
            prompts, SamplingParams(max_tokens=new, temperature=0, ignore_eos=True, detokenize=False), use_tqdm=False
        )
        return time.perf_counter() - start

    return (min(call(LONG), call(LONG)) - min(call(SHORT), call(SHORT))) / (LONG - SHORT)


if __name__ == "__main__":
    llm = load()
    vllm_peer.report([round_seconds(llm, int(requests)) for requests in sys.argv[1:]])
