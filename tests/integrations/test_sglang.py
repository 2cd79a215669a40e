"""Our model files inside SGLang: `make test-sglang`. Only our plug-in has the architecture that it loads."""

import pytest

from tests.support.hosts import IN_BOTH, assert_ours, other_weights, run_host, with_modelopt_file

pytestmark = [pytest.mark.slow, pytest.mark.host]


def run(name, options, tmp_path):
    (outcome,), printed = run_host(".venv-sglang", "sglang_on_cpu.py", [(name, options)], tmp_path)
    return outcome, printed


@pytest.mark.parametrize(
    ("name", "ranks"),
    [
        *((name, 1) for name in ("llama", "gemma3_text", "mixtral", "deepseek_v3", "example")),
        *((name, 1) for name in IN_BOTH),
        *((name, 1) for name in ("qwen3_5_text", "awq", "dora_with_new_tokens")),
        *((name, 2) for name in ("llama", "deepseek_v3", "example", "qwen3_5_text")),
    ],
)
def test_it_gives_our_tokens(name, ranks, tmp_path):
    """The fallback is refused on two ranks, so there the example runs on its own package's class."""
    assert_ours(*run(name, {"tp_size": ranks}, tmp_path)[0])


def test_a_format_that_sglang_would_take_for_itself_is_refused(tmp_path):
    (_, result), printed = run(with_modelopt_file(tmp_path), {}, tmp_path)
    assert result is None and "has ModelOpt's hf_quant_config.json" in printed


def test_weight_updates_reach_the_model(tmp_path):
    other = other_weights("deepseek_v3", tmp_path)
    (_, result), _ = run("deepseek_v3", {"reload": other}, tmp_path)
    assert_ours(other, result)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("gemma2", {}, "has soft_cap, which SGLang's backend 'torch_native' is not known to compute"),
        ("gpt_oss", {}, "has sinks, which"),
        ("baichuan2_alibi", {}, "No backend of SGLang does"),
        ("glm_moe_dsa", {}, "not the state of indexed layers"),
        ("llama", {"enable_lora": True, "max_lora_rank": 8, "lora_target_modules": ["q_proj"]}, "SGLang's enable_lora"),
        ("llama", {"quantization": "fp8", "dtype": "bfloat16"}, "SGLang's quantization"),
    ],
)
def test_what_is_not_served_is_refused_by_name(name, options, message, tmp_path):
    (_, result), printed = run(name, options, tmp_path)
    assert result is None and message in printed
