"""Run in vLLM's environment: reads [[folder, prompts, options], ...], and writes the outputs or the refusal of each.

Three options are not vLLM's. The weights of the folder `reload` go through `reload_weights`, and those of `send` reach
the model one at a time, as a trainer sends them. Every other request names the adapter `lora`.
"""

import json
import os
import sys
from pathlib import Path

import vllm_cpu_kernels  # noqa: F401

# isort: split
import vllm
from PIL import Image
from safetensors.torch import load_file
from vllm.lora.request import LoRARequest

from modeling import ModelingError

os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"


def update(engine, reload, send):
    if reload:
        engine.collective_rpc("reload_weights", kwargs={"weights_path": reload})
    for pair in load_file(Path(send, "model.safetensors")).items() if send else ():
        engine.apply_model(lambda model, pair=pair: model.load_weights([pair]))


def greedy(folder, prompts, options):
    reload, send, lora = (options.pop(name, None) for name in ("reload", "send", "lora"))
    adapters = [LoRARequest("adapter", 1, lora), None] * (len(prompts) // 2) if lora else None
    try:
        engine = vllm.LLM(
            folder,
            config_format="modeling",
            enforce_eager=True,
            max_model_len=128,
            max_num_seqs=8,
            kv_cache_memory_bytes=128 << 20,
            gpu_memory_utilization=0.1,
            skip_tokenizer_init=True,
            **{"dtype": "float32", "max_num_batched_tokens": 64, "block_size": 32} | options,
        )
        update(engine, reload, send)
        if lora:
            engine.llm_engine.add_lora(adapters[0])
    except (ModelingError, ValueError) as error:
        return str(error)
    settings = vllm.SamplingParams(temperature=0, max_tokens=12, ignore_eos=True, logprobs=0, detokenize=False)
    requests = [{"prompt_token_ids": prompt} for prompt in prompts]
    rounds = [engine.generate(requests, settings, use_tqdm=False, lora_request=adapters) for _ in range(2)]
    outputs = [[result.outputs[0] for result in results] for results in rounds]
    try:
        image = {"prompt_token_ids": prompts[1], "multi_modal_data": {"image": Image.new("RGB", (8, 8))}}
        with_image = list(engine.generate(image, settings, use_tqdm=False)[0].outputs[0].token_ids)
    except ValueError as error:
        with_image = str(error)
    return {
        "with_image": with_image,
        "cached": sum(result.num_cached_tokens for result in rounds[1]),
        "tokens": [[list(out.token_ids) for out in samples] for samples in outputs],
        "logprobs": [
            [[x[t].logprob for x, t in zip(o.logprobs, o.token_ids, strict=True)] for o in samples]
            for samples in outputs
        ],
    }


if __name__ == "__main__":
    jobs, results = map(Path, sys.argv[1:])
    results.write_text(json.dumps([greedy(*job) for job in json.loads(jobs.read_text())]))
