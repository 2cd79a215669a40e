"""Our model files inside vLLM. `make test-vllm` runs all of these, and `make test-slow` the first."""

import re

import pytest

from tests.support.hosts import IN_BOTH, SERVED, SMOL, assert_ours, run_host

pytestmark = pytest.mark.slow
OLDEST, CURRENT = ".venv-vllm", ".venv-vllm-current"
releases = pytest.mark.parametrize("environment", [OLDEST, CURRENT])
# On a CPU, vLLM's own MLA has neither chunked prefill nor a prefix cache.
MLA = {"attention_backend": "CPU_MLA", "max_num_batched_tokens": 128, "block_size": 16}


def run(environment, jobs, tmp_path):
    return run_host(environment, "vllm_on_cpu.py", jobs, tmp_path)[0]


@pytest.mark.parametrize("environment", [OLDEST, pytest.param(CURRENT, marks=pytest.mark.host)])
def test_each_feature_of_attention_gives_our_tokens(environment, tmp_path):
    for outcome in run(environment, [(name, {}) for name in (SMOL, *SERVED)], tmp_path):
        assert_ours(*outcome)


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
@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("example", {}), ("published_latent", MLA)])
def test_on_two_ranks(environment, name, options, tmp_path):
    """The fallback is refused here, so the example runs on its own package's class."""
    (outcome,) = run(environment, [(name, options | {"tensor_parallel_size": 2})], tmp_path)
    assert_ours(*outcome, cached=not options)


@pytest.mark.host
@releases
def test_what_is_not_served_is_refused_by_name(environment, tmp_path):
    refusals = {
        "vLLM's enable_lora cannot|LoRA is not supported for ModelingForCausalLM": ("llama", {"enable_lora": True}),
        "vLLM's quantization cannot": ("llama", {"quantization": "fp8", "dtype": "bfloat16"}),
        "vLLM's hf_overrides cannot": ("llama", {"hf_overrides": {"rms_norm_eps": 1.0}}),
        "vLLM's cpu_offload_gb cannot": ("llama", {"cpu_offload_gb": 1}),
        "vLLM needs attention sinks at load": ("fallback_with_sinks", {}),
        "vLLM cannot run layer 0 .* indexed layers": ("glm_moe_dsa", {}),
    }
    for message, (_, found) in zip(refusals, run(environment, [*refusals.values()], tmp_path), strict=True):
        assert re.search(message, str(found)), found
