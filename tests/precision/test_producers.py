"""Layers that quantisers packed, against those quantisers' own dequantisation. See tests/golden/README.md."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors import safe_open
from safetensors.torch import load_file

import modeling
from modeling import ModelingError
from modeling.kernels.reference.packed import PackedWeight
from modeling.loading.quantised.formats import format_of, parse_format
from tests.support.agreement import assert_close
from tests.support.quantised import configure, save
from tests.support.setups import GPU_FLOAT32, TORCH, load
from tests.support.tiny import LLAMA, save_tiny, tokens

pytestmark = pytest.mark.usefixtures("without_rounding")
GOLDEN = Path(__file__).parents[1] / "golden" / "producers"
LAYER = "model.layers.0.mlp.down_proj"


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("host"), LLAMA | {"hidden_size": 32, "intermediate_size": 64})


def graft(host, name, folder, **changes):
    """Writes `host` with the producer's layer and config to `folder`. Returns what the producer says the weight is."""
    with safe_open(path := GOLDEN / f"{name}.safetensors", "pt") as file:
        settings = json.loads(file.metadata()["quantization_config"])
    layer, tensors = load_file(path), load_file(host.folder / "model.safetensors")
    expected = layer.pop("expected")
    del tensors[f"{LAYER}.weight"]
    shutil.copy(host.folder / "config.json", folder)
    save(folder, tensors | {f"{LAYER}.{key}": tensor for key, tensor in layer.items()})
    configure(folder, quantization_config=settings | changes)
    return expected


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("name", sorted(path.stem for path in GOLDEN.iterdir()))
def test_a_layer_equals_its_producers_dequantisation(name, setup, host, tmp_path):
    expected, prompt = graft(host, name, tmp_path), tokens(9, 0)
    host.oracle.get_parameter(f"{LAYER}.weight").data.copy_(expected)
    with load(tmp_path, setup) as lm:
        weight = lm.model.layers[0].mlp.down_proj.weight
        assert isinstance(weight, PackedWeight)
        torch.testing.assert_close(weight.float().cpu(), expected, rtol=2**-22, atol=0)
        assert_close(lm(torch.tensor([prompt])).logits[0], host.logits(prompt))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gptqmodel-v2-sym", {"format": "gptq", "checkpoint_format": "gptq"}, "read as 9.*'gptq_v2'"),
        ("gptqmodel-v1-sym", {"format": "gptq_v2", "checkpoint_format": "gptq_v2"}, "read as 7.*'gptq'"),
        ("gptqmodel-v1", {"meta": None}, "zero point of 0"),
    ],
)
def test_zero_points_that_the_config_does_not_explain_are_refused(name, changes, message, host, tmp_path):
    graft(host, name, tmp_path, **changes)
    with pytest.raises(ModelingError, match=message):
        modeling.from_pretrained(tmp_path, device="cpu")


def test_modelopt_may_be_declared_in_its_own_file_which_a_plain_copy_ignores(host, tmp_path):
    expected = graft(host, "modelopt-nvfp4", tmp_path)
    shutil.copy(host.folder / "config.json", tmp_path)
    with safe_open(GOLDEN / "modelopt-nvfp4.safetensors", "pt") as file:
        (tmp_path / "hf_quant_config.json").write_text(file.metadata()["hf_quant_config"])
    with load(tmp_path) as lm:
        assert torch.equal(lm.model.layers[0].mlp.down_proj.weight.float(), expected)
    shutil.copy(host.folder / "model.safetensors", tmp_path)
    with load(tmp_path, quantize="int8") as lm:
        assert "int8" in lm.explain()


def test_deepseek_v4_may_name_its_expert_dtype_in_either_place():
    """As published it is beside `quantization_config`. transformers 5.27 also writes it inside."""
    settings = {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"}
    beside = format_of(transformers.DeepseekV4Config(quantization_config=settings, expert_dtype="fp4"))
    assert beside == parse_format(settings | {"expert_dtype": "fp4"}, "The config")
    assert beside.experts.quant_type == "e2m1" and beside.linears.quant_type == "e4m3"
    with pytest.raises(ModelingError, match="expert_dtype"):
        parse_format(settings | {"expert_dtype": "int2"}, "The config")


@pytest.mark.parametrize("name", ["GPTQ", "Awq", "FineGrainedFP8", "FbgemmFp8", "Mxfp4"])
def test_every_key_that_transformers_writes_is_known(name):
    config = getattr(transformers, f"{name}Config")(**({"bits": 4} if name == "GPTQ" else {}))
    assert parse_format(json.loads(json.dumps(config.to_dict())), "The config")
