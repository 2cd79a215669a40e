"""A tiny model that ModelOpt exported with FP8 attention, an NVFP4 MLP, and experts and a head in W4A16."""

import json
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import modeling
from modeling import ModelingError
from modeling.kernels.reference.packed import PackedWeight
from tests.support.export_modelopt import GOLDEN
from tests.support.rounding import RoundedInputs, assert_rounds_like, by_compressed_tensors
from tests.support.setups import GPU_FLOAT32, TORCH, load

DEQUANTISED = GOLDEN.parent / "dequantised.safetensors"
CONFIG = json.loads((GOLDEN / "config.json").read_text())
DECLARATION = CONFIG["quantization_config"]
PROMPTS = torch.randint(3, 64, (20, 4), generator=torch.Generator().manual_seed(0)).tolist()
Q_PROJ, EXPERTS = "model.layers.0.self_attn.q_proj", "model.layers.1.mlp.experts"


def copy_with(folder, **changes):
    shutil.copy(GOLDEN / "model.safetensors", folder)
    (folder / "config.json").write_text(json.dumps(CONFIG | changes))
    return folder


@pytest.fixture(scope="module")
def oracle(tmp_path_factory):
    """transformers on ModelOpt's dequantised weights. compressed-tensors rounds the inputs, as ModelOpt needs CUDA."""
    folder = tmp_path_factory.mktemp("plain")
    (folder / "config.json").write_text(json.dumps({k: v for k, v in CONFIG.items() if k != "quantization_config"}))
    weights, roundings = load_file(shutil.copy(DEQUANTISED, folder / "model.safetensors")), []
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, experts_implementation="eager")
    for name, scale in load_file(GOLDEN / "model.safetensors").items():
        if name.endswith(".input_scale"):
            nvfp4 = {"num_bits": 4, "group_size": 16, "strategy": "tensor_group", "dynamic": "local"}
            nvfp4 |= {"global_scale": 1 / scale, "scale_dtype": torch.float8_e4m3fn}
            rounding = partial(by_compressed_tensors, **{"scale": scale} if "self_attn" in name else nvfp4)
            roundings.append((weights[name.replace("input_scale", "weight")], rounding))

    def logits(ids):
        with RoundedInputs(roundings):
            return model(torch.tensor([ids])).logits[0]

    return logits


def held(lm):
    """How each weight is packed, and how the inputs of each linear layer are rounded."""
    packed = {name: w.scheme.quant_type for name, w in lm.model.named_parameters() if isinstance(w, PackedWeight)}
    linears = {name: layer for name, layer in lm.model.named_modules() if isinstance(layer, modeling.layers.Linear)}
    return packed, {name: {rounding.code for _, rounding in layer.roundings} for name, layer in linears.items()}


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
def test_each_layer_follows_its_own_algorithm(setup, oracle):
    with load(GOLDEN, setup, dtype="float32") as lm:
        assert_rounds_like(lm, oracle, PROMPTS)
        packed, _ = held(lm)
        assert len(packed) == 9
        assert all(code == ("e4m3" if "self_attn" in name else "e2m1") for name, code in packed.items())


def test_the_config_alone_plans_what_the_checkpoint_loads():
    with load(GOLDEN) as loaded, modeling.from_config(CONFIG, device="cpu") as planned:
        assert held(planned) == held(loaded)


def test_the_declaration_may_be_in_its_own_file(tmp_path, oracle):
    shutil.copy(GOLDEN / "hf_quant_config.json", copy_with(tmp_path, quantization_config=None))
    with load(tmp_path) as lm:
        assert_rounds_like(lm, oracle, PROMPTS)


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ({Q_PROJ: None}, "q_proj.weight is quantised, but quantized_layers does not list it"),
        ({Q_PROJ: {"quant_algo": "MXFP8"}}, "q_proj', quant_algo='MXFP8' is not implemented"),
        ({Q_PROJ: {"quant_algo": "NVFP4"}}, "q_proj.weight cannot be read"),
        ({Q_PROJ: "FP8"}, "quantized_layers must map names to objects"),
        ({EXPERTS: {"quant_algo": "W4A16_NVFP4", "group_size": 32}}, "group_size=32"),
        ({EXPERTS: {"quant_algo": "W4A16_NVFP4", "lora_rank": 8}}, "'lora_rank'"),
        ({EXPERTS: {"quant_algo": "NVFP4"}}, "lacks the scale of its inputs"),
    ],
)
def test_a_wrong_declaration_is_refused(layers, message, tmp_path):
    layers = {name: layer for name, layer in (DECLARATION["quantized_layers"] | layers).items() if layer}
    with pytest.raises(ModelingError, match=message):
        load(copy_with(tmp_path, quantization_config=DECLARATION | {"quantized_layers": layers}))
