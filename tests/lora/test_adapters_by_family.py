"""Names and layouts differ by family: packed and interleaved projections, scaled embeddings, latent attention."""

import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from modeling import ModelingError
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_close
from tests.support.families import CONFIGS, GOLDEN, make
from tests.support.setups import load
from tests.support.tiny import load_oracle, tokens

QUICK = ("gemma2", "deepseek_v3", "gpt_bigcode")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.slow) for name in CONFIGS]
)
def test_dora_on_every_layer_equals_peft(name, tmp_path):
    base, prompt = make(name, tmp_path / "base"), tokens(12, 0)
    # peft turns the names of experts' projections, wherever they occur, into target_parameters.
    layers = [
        path
        for path, module in load_oracle(base.folder).named_modules()
        if isinstance(module, nn.Linear | nn.Embedding | Conv1D)
        and ("mlp" not in path or "expert" not in str(CONFIGS[name]))
    ]
    peft, lm = save_adapter(base.folder, tmp_path / "lora", target_modules=layers, use_dora=True), load(base.folder)
    lm.load_adapter(peft.folder)
    assert_close(lm(torch.tensor([prompt])).logits[0], peft.logits(prompt))
    lm.update_weights(base.oracle.state_dict())
    assert lm.complete([prompt], max_new_tokens=3, ignore_eos=True)[0].token_ids == peft.greedy(prompt, 3)


@pytest.mark.parametrize("implementation", ["native", "transformers"])
def test_lora_on_muse_glimmers_embedding_follows_its_norm(implementation, vision, tmp_path):
    base, prompt = vision("muse_glimmer").folder, tokens(12, 0)
    peft = save_adapter(base, tmp_path, target_modules=["embed_tokens", "up_proj"])
    for merge in (False, True):
        lm = load(base, implementation=implementation)
        lm.load_adapter(peft.folder, merge=merge)
        assert_close(lm(torch.tensor([prompt])).logits[0], peft.logits(prompt))


def test_what_a_normed_embedding_cannot_take_is_refused(vision, tmp_path):
    base = vision("muse_glimmer").folder
    trained_tokens = save_adapter(base, tmp_path / "tokens", target_modules=["up_proj"], trainable_token_indices=[5])
    with pytest.raises(ModelingError, match="leaves out the norm"):
        load(trained_tokens.folder)
    first = save_adapter(base, tmp_path / "first", target_modules=["embed_tokens"])
    second = save_adapter(base, tmp_path / "second", target_modules=["up_proj"])
    with pytest.raises(ModelingError, match="cannot be a base"):
        load(second.folder, base=first.folder)


def merged_by_hand(source, folder, wanted):
    """An adapter for the stored weights that `wanted` matches, and a copy of the checkpoint with it added in."""
    generator, weights, tensors = torch.Generator().manual_seed(0), load_file(source / "model.safetensors"), {}
    for name, weight in weights.items():
        if weight.dim() == 2 and re.search(wanted, name):
            down, up = (0.1 * torch.randn(s, generator=generator) for s in ((3, weight.shape[1]), (len(weight), 3)))
            module = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            weights[name] = weight.float() + 2 * up @ down
    save_file(weights, shutil.copytree(source, folder) / "model.safetensors")
    return tensors, {"r": 3, "lora_alpha": 6}


@pytest.mark.parametrize("name", ["internlm2", "chatglm3", "baichuan2_rope", "deepseek_moe"])
def test_fused_interleaved_and_expert_weights_that_peft_cannot_load(name, tmp_path):
    tensors, config = merged_by_hand(GOLDEN / name, tmp_path / "merged", r"\.layers\.")
    lm, ids = load(GOLDEN / name), torch.tensor([tokens(12, 0)])
    lm.load_adapter(tensors, config=config)
    assert_close(lm(ids).logits, load(tmp_path / "merged")(ids).logits)


def test_a_weight_that_is_transformed_as_it_loads_takes_no_lora(tmp_path):
    tensors, config = merged_by_hand(GOLDEN / "baichuan2_rope", tmp_path / "merged", "lm_head")
    with pytest.raises(ModelingError, match="LoRA on lm_head is not implemented"):
        load(GOLDEN / "baichuan2_rope").load_adapter(tensors, config=config)
