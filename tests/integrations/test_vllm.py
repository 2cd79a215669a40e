"""Our model files inside vLLM. `make test-vllm` runs all of these, and `make test-slow` the first."""

import pytest

from tests.support.hosts import SERVED, SMOL, assert_ours, run_host

pytestmark = pytest.mark.slow
OLDEST, CURRENT = ".venv-vllm", ".venv-vllm-current"
releases = pytest.mark.parametrize("environment", [OLDEST, CURRENT])
# On a CPU, vLLM's own MLA has neither chunked prefill nor a prefix cache.
MLA = {"attention_backend": "CPU_MLA", "max_num_batched_tokens": 128, "block_size": 16}


def run(environment, jobs, tmp_path):
    return run_host(environment, "vllm_on_cpu.py", jobs, tmp_path)[0]


@pytest.mark.parametrize("environment", [OLDEST, pytest.param(CURRENT, marks=pytest.mark.host)])
def test_it_gives_our_tokens(environment, tmp_path):
    names = [SMOL, *SERVED, "llama", "gemma3_text", "mixtral", "deepseek_v3", "narrow_values", "example"]
    *served, latent = run(environment, [*((name, {}) for name in names), ("published_latent", MLA)], tmp_path)
    for folder, result in served:
        assert_ours(folder, result)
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
    outcomes = run(environment, [("llama", {name: value}) for name, value in options.items()], tmp_path)
    for name, (_, refusal) in zip(options, outcomes, strict=True):
        assert f"vLLM's {name} cannot be used" in refusal
