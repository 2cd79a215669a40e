"""Adapters that reach the vision tower or the projector, against peft."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

from modeling import ModelingError
from tests.support.setups import GPU_FLOAT32, TORCH, load
from tests.support.vision import SMALL, WIDE, TinyVision, load_oracle, user

CONVERSATION = user(WIDE, "and", SMALL, "?")
ADAPTERS = {
    "everywhere": ("idefics3", {"target_modules": "all-linear"}),
    "tower alone": ("qwen3_vl", {"target_modules": ["qkv", "linear_fc2"], "lora_bias": True}),
    "DoRA": ("llava", {"target_modules": ["q_proj", "linear_1"], "use_dora": True, "use_rslora": True}),
    "convolution": ("qwen2_5_vl", {"target_modules": ["proj", "v_proj"]}),
    "saved projector": ("gemma3", {"target_modules": ["k_proj"], "modules_to_save": ["multi_modal_projector"]}),
    "cross-attention": ("mllama", {"target_modules": ["k_proj", "v_proj", "multi_modal_projector"]}),
}


def save_adapter(base, folder, **config):
    torch.manual_seed(0)
    model = get_peft_model(load_oracle(base.folder), LoraConfig(r=4, lora_alpha=6, **config)).eval()
    for parameter in (weight for weight in model.parameters() if weight.requires_grad):
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return TinyVision(folder, model, base.processor)


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_equals_peft_beside_the_base(vision, name, setup, tmp_path):
    family, config = ADAPTERS[name]
    base = vision(family)
    adapted, lm = save_adapter(base, tmp_path, **config), load(base.folder, setup)
    lm.load_adapter(tmp_path, "tuned")
    logits = lm(**base.inputs(CONVERSATION, CONVERSATION).to(lm.device), adapter=["tuned", None]).logits.cpu()
    for found, oracle in zip(logits, (adapted, base), strict=True):
        torch.testing.assert_close(found, oracle.logits(CONVERSATION), atol=1e-4, rtol=1e-4)


def test_features_are_shared_only_while_the_tower_is_the_same(vision, tmp_path):
    base = vision("llava")
    lm, inputs = load(base.folder), base.inputs(user(WIDE))
    lm(**inputs)
    for targets, computed in ((["o_proj"], 1), (["linear_1"], 2), (["fc1"], 3)):
        adapted = save_adapter(base, tmp_path / targets[0], target_modules=targets)
        lm.load_adapter(adapted.folder)
        torch.testing.assert_close(lm(**inputs).logits[0], adapted.logits(user(WIDE)), atol=1e-4, rtol=1e-4)
        assert lm.stats.computed_images == computed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda name, tensor: None if ".1." in name else tensor, r"targets .*layers\.1\.mlp\.fc1, but"),
        (lambda name, tensor: tensor[:, 1:].clone(), "but the config asks for"),
        (lambda name, tensor: tensor * torch.nan, "NaN"),
    ],
)
def test_a_damaged_tower_adapter_is_refused(vision, change, message, tmp_path):
    save_adapter(vision("llava"), tmp_path, target_modules=["fc1"])
    file = tmp_path / "adapter_model.safetensors"
    changed = {name: change(name, tensor) for name, tensor in load_file(file).items()}
    save_file({name: tensor for name, tensor in changed.items() if tensor is not None}, file)
    with pytest.raises(ModelingError, match=message):
        load(tmp_path)
