"""LoRA on routed experts, in both of the forms that peft reads."""

import json
import warnings

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file

from modeling import ModelingError
from tests.lora.test_adapters_by_family import merged_by_hand
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_close
from tests.support.families import CONFIGS, make
from tests.support.setups import GPU_FLOAT32, INTERPRETED, load
from tests.support.tiny import Tiny, load_oracle, save_tiny, tokens

PROMPT = tokens(12, 0)
BOTH = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def assert_equals_peft(lm, peft, base):
    together = lm(torch.tensor([PROMPT] * 2), adapter=["default", None]).logits.cpu()
    assert_close(together[0], peft.logits(PROMPT))
    assert_close(together[1], base.logits(PROMPT))
    (out,) = lm.complete([PROMPT], max_new_tokens=3, ignore_eos=True, logprobs=True)
    assert out.logprobs == pytest.approx(peft.logprobs(PROMPT, out.token_ids).tolist(), abs=1e-4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {}),
        ("mixtral", {}),
        ("deepseek_v3", {}),
        ("gpt_oss", {"target_parameters": BOTH, "use_rslora": True}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": [f"1.{BOTH[1]}"], "rank_pattern": {"down_proj": 2}}),
    ],
)
def test_target_parameters_equal_peft_merged_or_not(family, settings, tmp_path):
    base = make(family, tmp_path / "base")
    peft, lm = save_adapter(base.folder, tmp_path / "lora", **settings), load(base.folder)
    assert json.loads((peft.folder / "adapter_config.json").read_text())["target_parameters"]
    for merge in (False, True):
        lm.load_adapter(peft.folder, merge=merge)
        assert_equals_peft(lm, peft, base)


@pytest.mark.parametrize("setup", [INTERPRETED, GPU_FLOAT32])
@pytest.mark.slow
def test_unmerged_experts_run_on_the_kernels_and_in_graphs(setup, tmp_path):
    base = make("qwen3_moe", tmp_path / "base")
    peft = save_adapter(base.folder, tmp_path / "lora", target_modules=[], target_parameters=BOTH)
    lm = load(base.folder, setup)
    lm.load_adapter(peft.folder)
    (out,) = lm.complete([PROMPT[:4]], max_new_tokens=3, ignore_eos=True, logprobs=True)
    assert out.logprobs == pytest.approx(peft.logprobs(PROMPT[:4], out.token_ids).tolist(), abs=1e-4)


@pytest.mark.parametrize(("family", "names"), [("qwen3_moe", "gate_proj up_proj down_proj"), ("mixtral", "w1 w2 w3")])
@pytest.mark.slow
def test_factors_for_each_expert_equal_peft_merged_or_not(family, names, tmp_path):
    base = make(family, tmp_path / "base")
    tensors, config = merged_by_hand(base.folder, tmp_path / "merged", r"\.experts\.\d")
    (folder := tmp_path / "lora").mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    config |= {"peft_type": "LORA", "task_type": "CAUSAL_LM", "target_modules": names.split()}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    with warnings.catch_warnings(action="ignore"):
        peft, lm = Tiny(folder, PeftModel.from_pretrained(load_oracle(base.folder), folder)), load(base.folder)
    for merge in (False, True):
        lm.load_adapter(folder, merge=merge)
        assert_equals_peft(lm, peft, base)


@pytest.mark.parametrize("options", [{"quantize": "int8"}, {"deterministic": True}])
@pytest.mark.slow
def test_unmerged_equals_merged_on_other_bases(options, tmp_path):
    base = make("qwen3_moe", tmp_path / "base")
    peft, lm, found = save_adapter(base.folder, tmp_path / "lora"), load(base.folder, **options), []
    for merge in (False, True):
        lm.load_adapter(peft.folder, merge=merge)
        found.append(lm.complete([PROMPT], max_new_tokens=3, ignore_eos=True, logprobs=True)[0].logprobs)
    assert found[0] == pytest.approx(found[1], abs=1e-4)


@pytest.mark.parametrize(("family", "size"), [("qwen3_moe", 32), ("qwen3_moe", 24), ("gpt_oss", 64)])
def test_factors_of_peft_0_18_keep_its_axes(family, size, tmp_path):
    """peft 0.18 added B @ A to [experts, a, b] as a [b, a] product, also where a stack is square."""
    sizes = {"moe_intermediate_size": size} if family == "qwen3_moe" else {"intermediate_size": size}
    base = save_tiny(tmp_path / "base", CONFIGS[family] | sizes)
    folder = save_adapter(base.folder, tmp_path / "lora", target_modules=[], target_parameters=BOTH).folder
    config, tensors = folder / "adapter_config.json", {}
    config.write_text(json.dumps(json.loads(config.read_text()) | {"peft_version": "0.18.1"}))
    for name, stack in base.oracle.named_parameters():
        if name.endswith(tuple(BOTH)):
            (count, rows, columns), (module, _, weight) = stack.shape, name.rpartition(".")
            down, up = 0.2 * torch.randn(count * 4, rows), 0.2 * torch.randn(columns, 4 * count)
            module = f"base_model.model.{module}" + ".base_layer" * (weight == "gate_up_proj")
            tensors |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            stack.data += 1.5 * torch.einsum("ore,eri->eio", up.view(columns, 4, count), down.view(count, 4, rows))
    save_file(tensors, folder / "adapter_model.safetensors")
    assert_close(load(folder)(torch.tensor([PROMPT])).logits[0], base.logits(PROMPT))


def test_factors_that_are_missing_or_of_another_shape_are_refused(tmp_path):
    base = make("mixtral", tmp_path / "base")
    folder, lm = save_adapter(base.folder, tmp_path / "lora").folder, load(base.folder)
    tensors = load_file(folder / "adapter_model.safetensors")
    for changed, message in (
        ({name: tensor for name, tensor in tensors.items() if ".1.mlp.experts" not in name}, "holds no tensors for it"),
        (
            {name: tensor.T if "experts" in name else tensor for name, tensor in tensors.items()},
            "fit none of its target_param",
        ),
        (
            {name: tensor for name, tensor in tensors.items() if "experts.lora_B" not in name},
            "must hold a lora_A and a",
        ),
    ):
        with pytest.raises(ModelingError, match=message):
            lm.load_adapter(changed, config=folder)
