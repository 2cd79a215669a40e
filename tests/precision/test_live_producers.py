"""Whole tiny models that compressed-tensors and bitsandbytes quantise and save here, against what those compute."""

import copy
import itertools
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from modeling.kernels.reference.packed import PackedWeight
from tests.support.agreement import assert_close
from tests.support.families import CONFIGS
from tests.support.rounding import assert_rounds_like
from tests.support.setups import GPU_FLOAT32, TORCH, load
from tests.support.tiny import GPT2, LLAMA, save_tiny, tokens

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


def calibrate(model):
    """Scales for activations, keys and values under which a few saturate. In layer 0 no two are alike."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        spread = 1 + torch.rand(parameter.shape, generator=generator) * ("layers.0." in name)
        if name.endswith("_zero_point"):
            parameter.data.fill_(-9 if name.endswith("input_zero_point") and parameter.dtype == torch.int8 else 0)
        elif name.endswith("_scale"):
            parameter.data.copy_(spread * (300 if "global" in name else 0.03))


def fake_quantised(tiny, preset, kv_cache=None, inputs=None, **weights):
    """Rounds to the nearest code, as llm-compressor's QuantizationModifier does."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = copy.deepcopy(tiny.oracle), q.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = arguments = q.QuantizationArgs(**scheme.weights.model_dump() | weights)
    scheme.input_activations = q.QuantizationArgs(**inputs) if inputs else scheme.input_activations
    config = q.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"], kv_cache_scheme=kv_cache)
    q.apply_quantization_config(model, config)
    calibrate(model)
    linears = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in linears.values():
        groups = layer.weight.view(*(*layer.weight_scale.shape, 1)[:2], -1)
        overall = getattr(layer, "weight_global_scale", None)
        if overall is not None:
            overall.data.copy_(generate_gparam(groups.min(), groups.max()))
        scales, zeros = calculate_qparams(groups.amin(-1), groups.amax(-1), arguments, overall)
        layer.weight_scale.data.copy_(scales.view_as(layer.weight_scale))
        layer.weight_zero_point.data.copy_(zeros.view_as(layer.weight_zero_point))
    return model


def compress(tiny, folder, *arguments, **changes):
    """Saves the quantised model. Returns a function from ids to the logits that its producer computes."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import ModelCompressor

    model, oracle = (fake_quantised(tiny, *arguments, **changes) for _ in range(2))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return lambda ids: oracle(torch.tensor([ids]), use_cache=True).logits[0]


FP8_CACHE = {"num_bits": 8, "type": "float"}
ASYMMETRIC_INT8 = {"num_bits": 8, "symmetric": False}


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize(
    ("preset", "changes", "options", "rounded"),
    [
        ("W8A8", {"inputs": ASYMMETRIC_INT8 | {"dynamic": True, "strategy": "token"}}, {}, ["activations"]),
        ("W8A8", {"inputs": ASYMMETRIC_INT8, "strategy": "tensor"}, {}, ["activations"]),
        ("FP8", {"kv_cache": FP8_CACHE}, {}, ["activations", "values"]),
        ("FP8_DYNAMIC", {}, {}, ["activations"]),
        ("NVFP4", {}, {}, ["activations"]),
        ("NVFP4A16", {"kv_cache": FP8_CACHE | {"strategy": "attn_head"}}, {}, ["values"]),
        ("NVFP4A16", {"kv_cache": FP8_CACHE | {"strategy": "attn_head"}}, {"kv_cache_dtype": "fp8_e4m3"}, ["values"]),
        ("W4A16_ASYM", {"group_size": 32}, {}, []),
    ],
)
def test_compressed_tensors(preset, changes, options, rounded, setup, tiny, tmp_path):
    oracle = compress(tiny, tmp_path, preset, **changes)
    with load(tmp_path, setup, **options) as lm:
        assert all(isinstance(weight, PackedWeight) for weight in lm.model.layers.parameters() if weight.dim() == 2)
        assert_rounds_like(lm, oracle)
        assert [name for name in ("activations", "values") if f"{name} rounded to" in lm.explain()] == rounded


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
def test_each_layer_of_w8a8_equals_the_producers(setup, tiny, tmp_path):
    """Its scale puts each token's peak on a tie, at 127.5, so the layers must be given the very same inputs."""
    compress(tiny, tmp_path, "W8A8")
    oracle = fake_quantised(tiny, "W8A8").model.layers[0]
    with load(tmp_path, setup) as lm, torch.no_grad():
        block = lm.model.layers[0]
        pairs = {
            block.self_attn.qkv_proj: [oracle.self_attn.q_proj, oracle.self_attn.k_proj, oracle.self_attn.v_proj],
            block.mlp.down_proj: [oracle.mlp.down_proj],
        }
        for (layer, segments), num_tokens in itertools.product(pairs.items(), (1, 5, 70)):
            x = torch.randn(1, num_tokens, segments[0].in_features)
            assert_close(layer(x[0].to(setup["device"])), torch.cat([segment(x)[0] for segment in segments], -1))


def test_a_quantised_kv_cache_of_mla(tmp_path):
    tiny = save_tiny(tmp_path / "tiny", CONFIGS["deepseek_v3"] | {"first_k_dense_replace": 9})
    oracle = compress(tiny, tmp_path / "fp8", "FP8", FP8_CACHE)
    with load(tmp_path / "fp8") as lm:
        assert_rounds_like(lm, oracle)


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


@pytest.mark.parametrize(
    "config",
    [
        LLAMA | {"hidden_size": 128, "intermediate_size": 192},
        LLAMA | {"model_type": "phi3", "intermediate_size": 128, "pad_token_id": 0},
        GPT2,
    ],
    ids=["several blocks of scales", "split", "transposed"],
)
def test_double_quantisation_gives_the_weights_of_bitsandbytes(config, tmp_path):
    from bitsandbytes.functional import dequantize_4bit, quantize_4bit

    tiny = save_tiny(tmp_path, config)
    plain = {name: weight.clone() for name, weight in tiny.oracle.state_dict().items()}
    for name, weight in tiny.oracle.named_parameters():
        if weight.dim() == 2 and (".layers." in name or ".h." in name):
            matrix = weight.data.T if config is GPT2 else weight.data
            packed = quantize_4bit(matrix.contiguous(), quant_type="nf4", blocksize=64, compress_statistics=True)
            matrix.copy_(dequantize_4bit(*packed))
    asked = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    lm, expected = load(tmp_path, quantization_config=asked), load(tmp_path)
    expected.update_weights(tiny.oracle.state_dict())

    def share_of_equal_values(lm):
        packed = {name: weight for name, weight in lm.model.named_parameters() if isinstance(weight, PackedWeight)}
        pairs = [(weight.unpacked(), expected.model.get_parameter(name)) for name, weight in packed.items()]
        assert len(pairs) == 8
        return min(torch.isclose(*pair, rtol=1e-5, atol=0).float().mean() for pair in pairs)

    # On the CPU, bitsandbytes rounds about one scale in 500 to the farther of two almost equally near levels.
    assert share_of_equal_values(lm) > 0.98
    lm.update_weights(plain)
    assert share_of_equal_values(lm) > 0.98
    assert share_of_equal_values(load(tmp_path, quantize="nf4")) < 0.2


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
