"""From `from_pretrained` to the first token of the 8B in a new process, with weights that were just written to disk."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from safetensors.torch import save_file

import modeling
from benchmarks.measure import Figure, ceilings, free_memory, wall_seconds
from benchmarks.shapes import LLAMA_8B

SHARDS = 8
CHILD = """
import json, sys, time
from pathlib import Path
import modeling

def compiled():
    return len(list(Path(sys.argv[2]).glob("*/*.cubin")))

start = time.perf_counter()
from transformers import LlamaConfig  # from_pretrained would do this; here its time can be told apart
imports = time.perf_counter() - start
lm = modeling.from_pretrained(sys.argv[1])
lm.complete([list(range(10, 138))], max_new_tokens=1)
seconds, before = time.perf_counter() - start, compiled()
for requests, shared, distinct in [(1, 0, 1), (3, 0, 17), (1, 0, 3001), (70, 400, 5), (300, 0, 2)]:
    lm.complete([[7] * shared + [100 + i] * distinct for i in range(requests)], max_new_tokens=3, ignore_eos=True)
lm.score([([5] * 33, [6] * 7)])
print(json.dumps([seconds, imports, before, compiled() - before]))
"""


def _write_checkpoint(folder: Path) -> None:
    with modeling.from_config(LLAMA_8B, max_cache_tokens=1, attention="torch") as lm:
        weights = lm.model.state_dict()
        files = {name: f"model-{i % SHARDS + 1:05}-of-{SHARDS:05}.safetensors" for i, name in enumerate(weights)}

        def write(file: str) -> None:
            save_file({name: weights[name].cpu() for name in files if files[name] == file}, folder / file)

        with ThreadPoolExecutor(SHARDS) as pool:
            list(pool.map(write, set(files.values())))
        weights.clear()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "config.json").write_text(json.dumps(LLAMA_8B))


def _update(folder: Path) -> Figure:
    gigabytes = sum(file.stat().st_size for file in folder.iterdir()) / 1e9
    with modeling.from_config(folder, attention="torch") as lm:
        first, second = (gigabytes / wall_seconds(lambda: lm.update_weights(folder)) for _ in range(2))
    return Figure("update_weights, 8B, from the page cache", second, "GB/s", target=15, note=f"first call {first:.1f}")


def run() -> Iterator[Figure]:
    ceilings()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryDirectory() as kernels:
        _write_checkpoint(Path(folder))
        yield _update(Path(folder))
        free_memory()
        for cache, target in (("cold", 60), ("warm", 10)):
            command = [sys.executable, "-c", CHILD, folder, kernels]
            environment = os.environ | {"TRITON_CACHE_DIR": kernels}
            seconds, imports, early, late = json.loads(subprocess.check_output(command, env=environment))
            name, note = f"first token, 8B, {cache} kernel cache", f"{imports:.1f} s of it import transformers"
            yield Figure(name, seconds, "s", target=target, lower_is_better=True, note=note)
            if cache == "cold":
                note = f"over other lengths and batch sizes; {early} by the first token"
                yield Figure("kernels compiled in mid-run", late, "", target=0, lower_is_better=True, note=note)
