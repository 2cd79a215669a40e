"""The rounding of activations that checkpoints declare, against the quantisers of compressed-tensors and transformers.

test_live_producers.py has whole models that compressed-tensors makes and runs, with quantised KV caches too.
"""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file

from modeling import ModelingError
from modeling.kernels.reference import rounding as reference
from modeling.kernels.reference.rounding import Rounding
from modeling.loading.quantised.formats import parse_format
from tests.support.families import make
from tests.support.quantised import PROJECTIONS, compressed_tensors, save
from tests.support.rounding import assert_rounds_like, by_compressed_tensors, by_transformers, rounded_oracle
from tests.support.setups import DEVICE, GPU, GPU_FLOAT32, TORCH, load, needs_interpreter
from tests.support.stateful import save_stateful

ORACLES = {
    Rounding("e4m3"): partial(by_compressed_tensors, strategy="token"),
    Rounding("e4m3", group=48): partial(by_compressed_tensors, strategy="group", group_size=48),
    Rounding("e4m3", group=32, scale_format="power of two"): partial(by_transformers, group=32, scale_fmt="ue8m0"),
    Rounding("e4m3", max_peak=2.0): lambda x: by_compressed_tensors(x.clamp(-2, 2), strategy="token"),
    Rounding("e4m3", False, calibrated=((0.0234375, 0.0),)): partial(by_compressed_tensors, scale=0.0234375),
    Rounding("int8"): partial(by_compressed_tensors, type="int", strategy="token"),
    Rounding("int8", symmetric=False): partial(by_compressed_tensors, type="int", strategy="token", symmetric=False),
    Rounding("int8", False, symmetric=False, calibrated=((0.046875, -9.0),)): partial(
        by_compressed_tensors, type="int", symmetric=False, scale=0.046875, zero=-9
    ),
    Rounding("e2m1", group=16, scale_format="e4m3", calibrated=((1 / 256, 0.0),)): partial(
        by_compressed_tensors,
        num_bits=4,
        strategy="tensor_group",
        group_size=16,
        dynamic="local",
        scale_dtype=torch.float8_e4m3fn,
        global_scale=256,
    ),
}


def activations(channels=200):
    """Rows of many sizes, with ties (they have few bits), outliers, zeros, and a row of one sign."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(9, channels, generator=generator) * torch.logspace(-3, 1.5, 9)[:, None]
    x[1], x[2], x[3, :64], x[4, 7] = 0, x[2].abs(), 0, 90
    return x.bfloat16().float()


@pytest.mark.parametrize("rounding", ORACLES, ids=str)
def test_the_definition_is_the_producers(rounding):
    x = activations()
    torch.testing.assert_close(reference.fake_quantise(x, rounding), ORACLES[rounding](x), rtol=1e-6, atol=0)


@pytest.mark.parametrize("device", [pytest.param(DEVICE, marks=pytest.mark.gpu if GPU else needs_interpreter)], ids=str)
@pytest.mark.parametrize("rounding", [*ORACLES, Rounding("e4m3", False, calibrated=((0.01, 0.0), (0.3, 0.0)))], ids=str)
def test_the_kernel_equals_the_definition(rounding, device):
    kernels = pytest.importorskip("modeling.kernels.triton.rounding")
    for channels in (200, 14336) if GPU else (200,):
        x, ids = activations(channels), torch.arange(18, dtype=torch.int32).view(9, 2) // 3 % 2
        found = kernels.fake_quantise(x.to(device), rounding, None, ids.to(device)).cpu()
        torch.testing.assert_close(found, reference.fake_quantise(x, rounding, None, ids), rtol=1e-6, atol=0)


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize(
    ("family", "form", "pattern", "options"),
    [
        ("llama", "fp8-tensor", PROJECTIONS, {}),
        ("llama", "fp8-static", PROJECTIONS, {}),
        ("llama", "fp8-channel", r"(k|down)_proj\.weight$", {}),
        ("deepseek_v3", "fp8-block", PROJECTIONS, {}),
        ("deepseek_v3", "fp8-block", PROJECTIONS, {"kv_pool": "mha"}),
        ("mixtral", "fp8-static", PROJECTIONS, {}),
        ("mixtral", "fp8-block", r"(w[123]|gate)\.weight$", {"deterministic": True}),
    ],
)
def test_a_model_rounds_the_inputs_of_its_quantised_layers(family, form, pattern, options, setup, tmp_path):
    folder, oracle = rounded_oracle(make(family, tmp_path / "tiny"), form, tmp_path, pattern)
    with load(folder, setup, **options) as lm:
        assert_rounds_like(lm, oracle)
        assert "activations rounded to e4m3" in lm.explain()


@pytest.mark.slow
def test_an_adapter_on_experts_keeps_each_experts_input_scale(tmp_path):
    """The adapter is as peft makes it, with no effect yet."""
    from peft import LoraConfig, get_peft_model

    folder, oracle = rounded_oracle(tiny := make("mixtral", tmp_path / "tiny"), "fp8-static", tmp_path)
    config = LoraConfig(r=2, target_modules=[], target_parameters=["mlp.experts.gate_up_proj", "mlp.experts.down_proj"])
    get_peft_model(tiny.oracle, config).save_pretrained(tmp_path / "adapter")
    with load(tmp_path / "adapter", base=folder) as lm:
        assert_rounds_like(lm, oracle)


@pytest.mark.slow
def test_deepseek_v4_rounds_with_scales_that_are_powers_of_two(tmp_path):
    tiny = save_stateful(tmp_path / "tiny", "deepseek_v4", moe_intermediate_size=32)
    pattern = r"(\.w[123]|\.wq_[ab]|attn\.wkv|\.wo_[ab]|q_b_proj)\.weight$"
    folder, oracle = rounded_oracle(tiny, "deepseek-v4", tmp_path, pattern)
    with load(folder) as lm:
        assert_rounds_like(lm, oracle)


@pytest.mark.parametrize(
    ("scale", "message"), [(None, "lacks the scale of its inputs"), (0.0, "positive"), ([1.0, 2.0], "must hold 1 ")]
)
def test_a_missing_or_damaged_input_scale_is_named(scale, message, llama, tmp_path):
    folder, key = rounded_oracle(llama, "fp8-static", tmp_path)[0], "model.layers.0.mlp.up_proj.activation_scale"
    tensors = load_file(folder / "model.safetensors")
    del tensors[key]
    save(folder, tensors | ({} if scale is None else {key: torch.tensor(scale)}))
    with pytest.raises(ModelingError, match=f"up_proj.*{message}"):
        load(folder)


def with_inputs(**inputs):
    settings = compressed_tensors(strategy="channel")
    settings["config_groups"]["group_0"]["input_activations"] |= inputs
    return settings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (with_inputs(num_bits=6), "input_num_bits=6"),
        (with_inputs(dynamic=False), "input_strategy='token'"),
        (with_inputs(strategy="group"), "input_group_size"),
        (with_inputs(scale_dtype="torch.uint8"), "input_scale_dtype"),
        (with_inputs() | {"kv_cache_scheme": {"type": "float", "dynamic": True}}, "kv_cache_dynamic"),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": "high"}, "activation_scale_ub"),
    ],
)
def test_a_rounding_that_is_not_implemented_is_refused(settings, message):
    with pytest.raises(ModelingError, match=message):
        parse_format(settings, "The config")
