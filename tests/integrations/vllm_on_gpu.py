"""Run where vLLM has a GPU: reads [folder, batches of prompts, options], and writes what each batch gave.

Two options are not vLLM's. The weights of the folder `reload` are loaded after a sleep that drops the old ones, as
between a trainer's rollouts. Every request names the adapter `lora`.
"""

import json
import os
import sys
from pathlib import Path

os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1")

SETTINGS = {
    "config_format": "modeling",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "max_num_seqs": 80,
    "max_num_batched_tokens": 256,
    "enable_prefix_caching": True,
    "kv_cache_memory_bytes": 512 << 20,
    "gpu_memory_utilization": 0.02,
    "compilation_config": {"cudagraph_capture_sizes": [1, 8, 80]},
    "worker_extension_cls": "vllm_on_gpu.Inspection",
}


class Inspection:
    def cuda_graphs(self):
        return self.vllm_config.compilation_config.cudagraph_mode.name


def sampled(folder, batches, options):
    """A tiny model's greedy output loops, and would count the 16-bit error of a few tokens over and over."""
    import vllm
    from vllm.lora.request import LoRARequest

    reload, lora = options.pop("reload", None), options.pop("lora", None)
    engine = vllm.LLM(folder, **SETTINGS | options, enable_sleep_mode=bool(reload), enable_lora=bool(lora))
    if reload:
        engine.sleep(level=2)
        engine.wake_up()
        engine.collective_rpc("reload_weights", kwargs={"weights_path": reload})
    sampling = vllm.SamplingParams(max_tokens=24, ignore_eos=True, logprobs=8, detokenize=False)
    found = {"cuda_graphs": engine.collective_rpc("cuda_graphs")[0], "cached": 0, "batches": []}
    for prompts in batches:
        requests = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = engine.generate(requests, sampling, use_tqdm=False, lora_request=lora and LoRARequest("a", 1, lora))
        found["cached"] += sum(result.num_cached_tokens for result in results)
        outputs = [result.outputs[0] for result in results]
        logprobs = ([[(i, x.logprob) for i, x in step.items()] for step in out.logprobs] for out in outputs)
        found["batches"].append([(list(out.token_ids), top) for out, top in zip(outputs, logprobs, strict=True)])
    engine.llm_engine.engine_core.shutdown()
    return found


if __name__ == "__main__":
    job, result = map(Path, sys.argv[1:])
    result.write_text(json.dumps(sampled(*json.loads(job.read_text()))))
