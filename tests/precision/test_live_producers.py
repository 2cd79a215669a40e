"""Whole tiny models that compressed-tensors and bitsandbytes quantise and save here, against their dequantisation."""

import copy
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from modeling.kernels.reference.packed import PackedWeight
from tests.support.agreement import assert_close
from tests.support.setups import load
from tests.support.tiny import LLAMA, save_tiny, tokens

pytestmark = pytest.mark.slow
PROMPT = tokens(19, 0)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model whose down_proj has 160 inputs, so the blocks of bitsandbytes run from one row into the next."""
    return save_tiny(tmp_path_factory.mktemp("tiny"), LLAMA | {"hidden_size": 128, "intermediate_size": 160})


def assert_packed_and_equal(folder, oracle, **options):
    with load(folder, **options) as lm:
        weights = [weight for weight in lm.model.layers.parameters() if weight.dim() == 2]
        assert weights
        assert all(isinstance(weight, PackedWeight) for weight in weights)
        assert_close(lm(torch.tensor([PROMPT])).logits[0], oracle(torch.tensor([PROMPT])).logits[0])
        return lm.explain()


def nvfp4_in_float32(layer, arguments):
    """The producer's `decompress_model` would round it to bfloat16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization.lifecycle import dequantize

    codes = unpack_fp4_from_uint8(layer.weight_packed, layer.out_features, layer.in_features, torch.float32)
    return dequantize(codes, layer.weight_scale.float(), args=arguments, global_scale=layer.weight_global_scale)


def compress(tiny, folder, preset, kv_cache=None, inputs=None, **weights):
    """Rounds to the nearest code, as llm-compressor's QuantizationModifier does. Returns the dequantised model."""
    from compressed_tensors import quantization as q
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = copy.deepcopy(tiny.oracle), q.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = q.QuantizationArgs(**scheme.weights.model_dump() | weights)
    scheme.input_activations = q.QuantizationArgs(**inputs) if inputs else scheme.input_activations
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"], kv_cache_scheme=kv_cache)
    q.apply_quantization_config(model, config)
    for name, parameter in model.named_parameters():
        if name.endswith(("_scale", "_zero_point")):
            parameter.data.fill_(3)
    linears = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in linears.values():
        groups = layer.weight.view(*(*layer.weight_scale.shape, 1)[:2], -1)
        overall = getattr(layer, "weight_global_scale", None)
        if overall is not None:
            overall.data.copy_(generate_gparam(groups.min(), groups.max()))
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, overall)
        layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
        layer.weight_zero_point.data.copy_(zeros.view_as(layer.weight_zero_point))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    if preset.startswith("NVFP4"):
        weights = [nvfp4_in_float32(layer, arguments) for layer in linears.values()]
    else:
        compressor.decompress_model(model)
        weights = [layer.weight for layer in linears.values()]
    oracle = copy.deepcopy(tiny.oracle)
    for name, weight in zip(linears, weights, strict=True):
        oracle.get_submodule(name).weight.data.copy_(weight)
    return oracle


@pytest.mark.parametrize(
    ("preset", "changes", "unapplied"),
    [
        ("W8A8", {}, ["activations"]),
        ("W8A8", {"inputs": {"num_bits": 8, "symmetric": False}, "strategy": "tensor"}, ["activations"]),
        ("FP8", {"kv_cache": {"num_bits": 8, "type": "float"}}, ["activations", "KV cache"]),
        ("FP8_DYNAMIC", {}, []),
        ("NVFP4", {}, ["activations"]),
        ("NVFP4A16", {}, []),
        ("W4A16_ASYM", {"group_size": 32}, []),
    ],
)
def test_compressed_tensors(preset, changes, unapplied, tiny, tmp_path):
    report = assert_packed_and_equal(tmp_path, compress(tiny, tmp_path, preset, **changes))
    assert [name for name in ("activations", "KV cache") if f"{name} is not applied" in report] == unapplied


def in_nf4(folder, **settings):
    settings |= {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
    config = BitsAndBytesConfig(load_in_4bit=True, **settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")


def dequantised(tiny, model):
    from bitsandbytes.functional import dequantize_4bit

    oracle = copy.deepcopy(tiny.oracle)
    for name, weight in model.named_parameters():
        if state := getattr(weight, "quant_state", None):
            oracle.get_parameter(name).data.copy_(dequantize_4bit(weight.data, state))
    return oracle


@pytest.mark.parametrize("double", [False, True])
def test_a_checkpoint_of_bitsandbytes(double, tiny, tmp_path):
    (model := in_nf4(tiny.folder, bnb_4bit_use_double_quant=double)).save_pretrained(tmp_path)
    assert_packed_and_equal(tmp_path, dequantised(tiny, model))


@pytest.mark.parametrize("stored", [False, True])
def test_a_qlora_adapter_is_evaluated_on_the_base_that_it_was_trained_on(stored, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    tiny = save_tiny(tmp_path / "plain", LLAMA | {"hidden_size": 64, "intermediate_size": 128})
    (base := in_nf4(tiny.folder)).save_pretrained(tmp_path / "nf4")
    oracle, tiny = dequantised(tiny, base), replace(tiny, folder=tmp_path / "nf4" if stored else tiny.folder)
    config = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    get_peft_model(base, config).save_pretrained(tmp_path / "adapter")
    oracle, options = PeftModel.from_pretrained(oracle, tmp_path / "adapter"), {} if stored else {"quantize": "nf4"}
    assert_packed_and_equal(tmp_path / "adapter", oracle, base=tiny.folder, **options)
