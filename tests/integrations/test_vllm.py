"""Our model files inside vLLM. `make test-vllm` runs all of these, and `make test-slow` the first."""

import json
import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import modeling
from tests.support.hosts import (
    ADAPTERS,
    IN_BOTH,
    ROOT,
    SERVED,
    SMOL,
    assert_ours,
    folder_of,
    other_weights,
    python_of,
    run_host,
    with_modelopt_file,
)

pytestmark = pytest.mark.slow
OLDEST, CURRENT = ".venv-vllm", ".venv-vllm-current"
releases = pytest.mark.parametrize("environment", [OLDEST, CURRENT])
# On a CPU, vLLM's own MLA has neither chunked prefill nor a prefix cache.
MLA = {"attention_backend": "CPU_MLA", "max_num_batched_tokens": 128, "block_size": 16}


def run(environment, jobs, tmp_path, **variables):
    return run_host(environment, "vllm_on_cpu.py", jobs, tmp_path, **variables)[0]


@pytest.mark.parametrize("environment", [OLDEST, pytest.param(CURRENT, marks=pytest.mark.host)])
def test_each_feature_of_attention_gives_our_tokens(environment, tmp_path):
    other = other_weights("llama", tmp_path)
    jobs = [*((name, {}) for name in (SMOL, *SERVED, "qwen3_5_text", "awq", "lora")), ("llama", {"reload": other})]
    *served, (_, reloaded) = run(environment, jobs, tmp_path)
    for outcome in [*served, (other, reloaded)]:
        assert_ours(*outcome)


@pytest.mark.host
@pytest.mark.parametrize(("environment", "mode"), [(OLDEST, "layerwise"), (CURRENT, "layerwise"), (CURRENT, "direct")])
def test_weight_updates_reach_the_model(environment, mode, tmp_path):
    """vLLM's layers hold on to the sinks of gpt-oss and to the expansion of MLA. Gemma's head is tied."""
    options = {"gemma2": {}, "gpt_oss": {}, "fallback": {}, "published_latent": MLA}
    others = {name: other_weights(name, tmp_path) for name in options}
    jobs = [(name, options[name] | {"reload": others[name]}) for name in options]
    jobs += [(name, options[name] | {"send": others[name], "load_format": "dummy"}) for name in options]
    for (name, _), (_, result) in zip(jobs, run(environment, jobs, tmp_path, VLLM_RELOAD_MODE=mode), strict=True):
        assert_ours(others[name], result, cached=not options[name])


@pytest.mark.host
@releases
def test_hybrids_quantised_checkpoints_and_adapters_give_our_tokens(environment, tmp_path):
    names = ["qwen3_5_moe_text", "qwen3_next", "gptq-act-order", "fp8-block-weights", "mxfp4", "dora_with_new_tokens"]
    jobs = [*((name, {}) for name in names), (with_modelopt_file(tmp_path), {})]
    jobs += [("qwen3_5_text", {"enable_prefix_caching": False}), ("lora_on_latent", MLA)]
    *served, uncached, latent = run(environment, jobs, tmp_path)
    for outcome in served:
        assert_ours(*outcome)
    for outcome in (uncached, latent):
        assert_ours(*outcome, cached=False)


@pytest.mark.host
@releases
def test_vllms_own_lora_serves_an_adapter_beside_the_base(environment, tmp_path):
    """Qwen3.5 packs four projections in one. MLA's expansion is never called, so an adapter on it is refused."""
    names = ["lora", "lora_on_hybrid", "lora_on_latent"]
    adapters = [Path(folder_of(name, tmp_path / name)) for name in names]
    bases = [adapter.with_name(ADAPTERS[adapter.name][0]) for adapter in adapters]
    options = {"enable_lora": True}
    jobs = [(base, options | {"lora": adapter}) for base, adapter in zip(bases, adapters, strict=True)]
    *served, (_, refusal) = run(environment, [*jobs[:-1], (bases[-1], jobs[-1][1] | MLA)], tmp_path)
    for adapter, (_, result) in zip(adapters, served, strict=False):
        assert_ours(adapter, result, adapter=["default", None] * 2)
    assert re.search("cannot adapt .*kv_b_proj", refusal)


@pytest.mark.host
@releases
def test_the_openai_client_talks_to_vllm_serve(environment, llama, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--config-format modeling --host 127.0.0.1 --port {port} --dtype float32 --enforce-eager"
    flags += " --max-model-len 128 --block-size 32 --kv-cache-memory-bytes 128M --gpu-memory-utilization 0.1"
    python, scripts = python_of(environment), ROOT / "tests" / "integrations"
    command = [python, scripts / "vllm_cpu_kernels.py", "serve", llama.folder, *flags.split()]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "TRITON_INTERPRET": "0"}
    messages, printed = [{"role": "user", "content": "Hello"}], ""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(command, env=variables, start_new_session=True, **pipes) as server:
        try:
            while "Application startup complete" not in printed:
                line = server.stdout.readline()
                assert line, printed
                printed += line
            request = {"model": str(llama.folder), "messages": messages, "temperature": 0, "max_tokens": 8}
            client = [python, scripts / "openai_client.py", str(port), json.dumps(request)]
            text, streamed, logprobs = json.loads(subprocess.check_output(client, timeout=120))
        finally:
            os.killpg(server.pid, signal.SIGKILL)
    assert "Resolved architecture: ModelingForCausalLM" in printed
    with modeling.from_pretrained(llama.folder, device="cpu") as lm:
        ours = lm.chat(messages, max_new_tokens=8, logprobs=True)
    assert logprobs == pytest.approx(ours.logprobs, abs=2e-4)
    assert text == streamed == ours.text.removesuffix("\N{REPLACEMENT CHARACTER}")  # vLLM holds back half a character.


@pytest.mark.host
@releases
def test_each_sort_of_family_gives_our_tokens(environment, tmp_path):
    names = ["llama", "gemma3_text", "mixtral", "deepseek_v3", "narrow_values", "example", *IN_BOTH]
    *served, latent = run(environment, [*((name, {}) for name in names), ("published_latent", MLA)], tmp_path)
    for outcome in served:
        assert_ours(*outcome)
    assert_ours(*latent, cached=False)


@pytest.mark.host
@releases
@pytest.mark.parametrize(
    ("name", "options"),
    [*((name, {}) for name in ("llama", "example", "qwen3_5_text", "awq", "lora")), ("published_latent", MLA)],
)
def test_on_two_ranks(environment, name, options, tmp_path):
    """The fallback is refused here, so the example runs on its own package's class."""
    (outcome,) = run(environment, [(name, options | {"tensor_parallel_size": 2})], tmp_path)
    assert_ours(*outcome, cached=not options)


@pytest.mark.host
@releases
def test_what_is_not_served_is_refused_by_name(environment, tmp_path):
    refusals = {
        "vLLM's enable_lora on an adapter cannot": ("lora", {"enable_lora": True}),
        "vLLM's quantization cannot": ("llama", {"quantization": "fp8", "dtype": "bfloat16"}),
        "vLLM's hf_overrides cannot": ("llama", {"hf_overrides": {"rms_norm_eps": 1.0}}),
        "vLLM's cpu_offload_gb cannot": ("llama", {"cpu_offload_gb": 1}),
        "cannot be updated, because .* is an adapter": ("lora", {"send": other_weights("llama", tmp_path)}),
        "vLLM's mamba_cache_dtype cannot": ("qwen3_5_text", {"mamba_cache_dtype": "float16"}),
        "vLLM needs attention sinks at load": ("fallback_with_sinks", {}),
        "vLLM cannot run layer 0 .* indexed layers": ("glm_moe_dsa", {}),
    }
    for message, (_, found) in zip(refusals, run(environment, [*refusals.values()], tmp_path), strict=True):
        assert re.search(message, str(found)), found
