"""vLLM on the workloads of `real_use`, with its defaults: torch.compile, CUDA graphs and prefix caching.

It has a process of its own, and so the whole GPU: `python -m benchmarks.vllm_peer FORMAT MODEL WORKLOAD...`.
FORMAT is vLLM's `config_format`: "auto" for its own model, and "modeling" for ours inside it.
"""

import importlib.metadata
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.shapes import MODELS
from benchmarks.suites.real_use import WORKLOADS, Workload

LOCAL_ONLY = {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "HF_HUB_OFFLINE": "1"}
_VLLM_OPTIONS = {"quantize": "quantization", "kv_cache_dtype": "kv_cache_dtype"}
_RESULT = "rates: "


def installed_version() -> str | None:
    try:
        return importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        return None


def rates(model: str, workloads: Sequence[str], config_format: str = "auto") -> dict[str, float]:
    """Output tokens a second, by workload: the better of two calls on new prompts."""
    return in_subprocess(__name__, config_format, model, *workloads)


def in_subprocess(module: str, *arguments: str) -> Any:
    """What `module` passes to `report`, when it is run with these arguments."""
    command = [sys.executable, "-m", module, *arguments]
    run = subprocess.run(command, env=os.environ | LOCAL_ONLY, capture_output=True, text=True, check=False)
    if _RESULT not in run.stdout:
        sys.exit(f"vLLM failed in {module} on {' '.join(arguments)}:\n{run.stdout[-3000:]}\n{run.stderr[-3000:]}")
    return json.loads(run.stdout.rpartition(_RESULT)[2].splitlines()[0])


def report(result: Any) -> None:
    print(f"{_RESULT}{json.dumps(result)}", flush=True)


def load(model: str, **more: Any) -> Any:
    from transformers import AutoConfig
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm import LLM

    shape, options = MODELS[model]
    folder = Path.home() / ".cache" / "modeling-benchmarks" / model  # vLLM finds its compiled model by this path.
    architectures = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[shape["model_type"]]]
    AutoConfig.for_model(**shape, architectures=architectures).save_pretrained(folder)
    settings = {_VLLM_OPTIONS[name]: value for name, value in options.items()} | more
    return LLM(str(folder), load_format="dummy", skip_tokenizer_init=True, max_model_len=4096, **settings)


def rate(llm: Any, workload: Workload) -> float:
    from vllm import SamplingParams

    options = {"temperature": 0, "ignore_eos": True, "detokenize": False, **workload.sampling}
    sampling = [SamplingParams(max_tokens=count, **options) for count in workload.new]
    prompts = [{"prompt_token_ids": prompt} for prompt in workload.prompts()]
    start = time.perf_counter()
    outputs = llm.generate(prompts, sampling, use_tqdm=False)
    return sum(len(output.outputs[0].token_ids) for output in outputs) / (time.perf_counter() - start)


def main(config_format: str, model: str, *workloads: str) -> None:
    llm = load(model, config_format=config_format)
    report({name: max(rate(llm, WORKLOADS[name]) for _ in range(2)) for name in workloads})


if __name__ == "__main__":
    main(*sys.argv[1:])
