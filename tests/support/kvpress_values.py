"""Records what kvpress keeps of a prompt, and the log-probabilities that follow, for the tests of eviction.

kvpress needs an older transformers, so it runs in a second process, from a folder of its own:

    pip install --no-deps -t FOLDER kvpress==0.5.5 transformers==5.2.0 tokenizers==0.22.2 cachetools fire termcolor
    python -m tests.support.kvpress_values FOLDER
"""

import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from tests.support.tiny import LLAMA, load_oracle, save_tiny, tokens

FILE = Path(__file__).with_suffix(".json")
CONFIGS = {"llama": LLAMA, "qwen3": LLAMA | {"model_type": "qwen3", "head_dim": 32}}
BUDGET = 96
# No token comes twice: the first layer's keys would have equal norms, and rounding would choose between them.
PROMPT = (4 + torch.randperm(256, generator=torch.Generator().manual_seed(0))[:192]).tolist()
CONTINUATION = tokens(12, seed=1)


@torch.no_grad()
def record(folder, press):
    model = load_oracle(folder)
    model.set_attn_implementation("sdpa")  # Then SnapKV and TOVA compute their own attention weights.
    kept, score = [], press.score

    def noted(*arguments):
        scores = score(*arguments)
        kept.append([" ".join(map(str, head.topk(BUDGET).indices.sort().values.tolist())) for head in scores[0]])
        return scores

    press.score = noted
    with press(model):
        first = model(torch.tensor([PROMPT]), use_cache=True)
    assert first.past_key_values.get_seq_length() == BUDGET
    positions = len(PROMPT) + torch.arange(len(CONTINUATION))[None]
    later = model(torch.tensor([CONTINUATION]), past_key_values=first.past_key_values, position_ids=positions)
    logprobs = torch.cat([first.logits[0, -1:], later.logits[0, :-1]]).log_softmax(-1)
    return {"kept": kept, "logprobs": [round(float(logprobs[i, token]), 6) for i, token in enumerate(CONTINUATION)]}


def record_all(folder):
    import kvpress

    presses = {"streaming": "StreamingLLM", "snapkv": "SnapKV", "tova": "TOVA", "knorm": "Knorm", "keydiff": "KeyDiff"}
    values = {"made by": f"kvpress {version('kvpress')} on transformers {version('transformers')}"}
    for family in CONFIGS:
        for policy, name in presses.items():
            press = getattr(kvpress, f"{name}Press")(compression_ratio=1 - BUDGET / len(PROMPT))
            values[f"{family}, {policy}"] = record(Path(folder, family), press)
    FILE.write_text("{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in values.items()) + "\n}\n")


def main(packages):
    with tempfile.TemporaryDirectory() as folder:
        for family, config in CONFIGS.items():
            save_tiny(Path(folder, family), config)
        program = f"from tests.support.kvpress_values import record_all; record_all({folder!r})"
        subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": packages}, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
