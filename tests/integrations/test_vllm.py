"""Our model files inside vLLM. `make test-vllm` runs all of these, and `make test-slow` the first."""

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
@pytest.mark.parametrize(("name", "options"), [("llama", {}), ("published_latent", MLA)])
def test_on_two_ranks(environment, name, options, tmp_path):
    (outcome,) = run(environment, [(name, options | {"tensor_parallel_size": 2})], tmp_path)
    assert_ours(*outcome, cached=not options)


@pytest.mark.host
@releases
def test_what_is_not_served_is_refused_by_name(environment, tmp_path):
    options = {"enable_lora": True, "quantization": "fp8", "hf_overrides": {"rms_norm_eps": 1.0}, "cpu_offload_gb": 1}
    jobs = [("llama", {name: value}) for name, value in options.items()]
    *outcomes, (_, of_sinks) = run(environment, [*jobs, ("fallback_with_sinks", {})], tmp_path)
    assert "vLLM needs attention sinks at load" in of_sinks
    for name, (_, refusal) in zip(options, outcomes, strict=True):
        assert f"vLLM's {name} cannot be used" in refusal
