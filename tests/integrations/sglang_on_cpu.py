"""Run in SGLang's environment: reads [[folder, prompts, options], ...], and writes the outputs of each.

The option `reload` is not SGLang's: it names a folder with new weights.
"""

import json
import os
import sys
from pathlib import Path

from PIL import Image

os.environ.update(
    SGLANG_USE_CPU_ENGINE="1",
    SGLANG_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    TORCHDYNAMO_DISABLE="1",
    DO_NOT_TRACK="1",
    OMP_NUM_THREADS="1",
)
sys.path.append(str(Path(__file__).with_name("stubs")))


def greedy(folder, prompts, options):
    import sglang

    reload, cores = options.pop("reload", None), sorted(os.sched_getaffinity(0))
    os.environ["SGLANG_CPU_OMP_THREADS_BIND"] = "|".join(map(str, cores[: options.get("tp_size", 1)]))
    engine = sglang.Engine(
        model_path=folder,
        model_config_parser="modeling",
        host="127.0.0.1",
        device="cpu",
        attention_backend="torch_native",
        sampling_backend="pytorch",
        grammar_backend="none",
        skip_tokenizer_init=True,
        context_length=128,
        max_total_tokens=4096,
        chunked_prefill_size=64,
        **{"dtype": "float32"} | options,
    )
    if reload:
        engine.update_weights_from_disk(reload)
    settings = {"temperature": 0, "max_new_tokens": 12, "ignore_eos": True}
    # A recurrent state is cached only where a request ends.
    engine.generate(input_ids=prompts[0][:40], sampling_params=settings | {"max_new_tokens": 1})
    rounds = [engine.generate(input_ids=prompts, sampling_params=settings, return_logprob=True) for _ in range(2)]
    try:
        with_image = engine.generate(input_ids=prompts[1], image_data=Image.new("RGB", (8, 8)))["output_ids"]
    except ValueError as error:
        with_image = str(error)
    engine.shutdown()
    return {
        "with_image": with_image,
        "cached": sum(result["meta_info"]["cached_tokens"] for result in rounds[1]),
        "tokens": [[result["output_ids"] for result in results] for results in rounds],
        "logprobs": [[[x[0] for x in r["meta_info"]["output_token_logprobs"]] for r in results] for results in rounds],
    }


if __name__ == "__main__":
    jobs, results = map(Path, sys.argv[1:])
    results.write_text(json.dumps([greedy(*job) for job in json.loads(jobs.read_text())]))
