"""Quantised checkpoints and `quantize=` in the fallback."""

from dataclasses import replace

import pytest
import torch
from transformers.models.mixtral.modeling_mixtral import MixtralExperts
from transformers.models.olmoe.modeling_olmoe import OlmoeExperts

from modeling import ModelingError
from modeling.fallback.tiny_configs import tiny_config
from modeling.kernels.reference.packed import PackedWeight
from tests.support.agreement import assert_agrees, assert_close
from tests.support.any_type import save_any
from tests.support.quantised import compressed_tensors, configure, quantise
from tests.support.rounding import assert_rounds_like, rounded_oracle
from tests.support.setups import GPU_BFLOAT16, GPU_FLOAT32, TORCH, load
from tests.support.tiny import tokens
from tests.support.vision import SMALL, assert_chats, user


def checkpoint(name, folder, **changes):
    return save_any(folder / "tiny", tiny_config(name, num_hidden_layers=2, **changes))


def packed_weights(lm):
    return {name: weight for name, weight in lm.model.named_parameters() if isinstance(weight, PackedWeight)}


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize(
    ("name", "form", "count"),
    [("olmo", "awq", 14), ("olmo", "gptq-act-order", 14), ("olmoe", "w4a16", 12), ("olmoe", "fp8-block-weights", 12)],
)
def test_a_checkpoint_stays_packed_and_gives_the_result_of_its_values(name, form, count, setup, tmp_path):
    folder, plain = quantise(checkpoint(name, tmp_path), form, tmp_path)
    assert_agrees(replace(plain, folder=folder), setup, steps=3)
    assert len(packed_weights(load(folder, setup))) == count


@pytest.mark.parametrize("setup", [GPU_BFLOAT16])
def test_16_bit_error_is_near_that_of_transformers(setup, tmp_path):
    (folder, plain), ids = quantise(checkpoint("olmo", tmp_path), "gptq", tmp_path), tokens(60, 1)
    with load(folder, setup) as lm:
        assert_close(lm(torch.tensor([ids])).logits[0], plain.logits(ids), plain.logits(ids, torch.bfloat16, "cuda"))


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize(("name", "form"), [("olmo", "fp8-static"), ("olmoe", "fp8-block")])
def test_activations_are_rounded_as_declared(name, form, setup, tmp_path):
    folder, logits = rounded_oracle(checkpoint(name, tmp_path), form, tmp_path)
    with load(folder, setup) as lm:
        assert_rounds_like(lm, logits)


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize(("scheme", "tolerance"), [("int8", 0.01), ("int4", 0.15)])
def test_quantize_packs_linears_and_experts(scheme, tolerance, setup, tmp_path):
    tiny, ids = checkpoint("olmoe", tmp_path), tokens(30, 1)
    with load(tiny.folder, setup, quantize=scheme) as lm:
        packed = packed_weights(lm)
        assert len(packed) == 12
        for name, weight in packed.items():
            plain, values = tiny.oracle.get_parameter(name).data, weight.unpacked().cpu()
            assert 0 < (values - plain).norm() < tolerance * plain.norm()
            plain.copy_(values)
        assert_close(lm(torch.tensor([ids])).logits[0], tiny.logits(ids))


def test_a_quantised_language_model_takes_images(vision, tmp_path):
    tiny, conversations = vision("qwen2_vl"), [user(SMALL, "?")]
    folder, plain = quantise(tiny, "awq", tmp_path, r"\.layers\..*proj\.weight$")
    with load(folder) as lm:
        assert len(packed_weights(lm)) == 14
        assert_chats(lm, [plain.greedy(conversations[0], 3)], conversations)


def test_a_quantised_kv_cache_of_latent_attention_is_refused(tmp_path):
    folder, _ = quantise(checkpoint("minicpm3", tmp_path), "fp8-channel", tmp_path)
    cache = {"kv_cache_scheme": {"num_bits": 8, "type": "float", "strategy": "tensor"}}
    configure(folder, quantization_config=compressed_tensors(strategy="channel") | cache)
    with pytest.raises(ModelingError, match="declares a quantised KV cache, but the fallback"):
        load(folder)


def test_rounded_inputs_of_a_familys_own_experts_are_refused(tmp_path, monkeypatch):
    folder, _ = quantise(checkpoint("olmoe", tmp_path), "fp8-block", tmp_path)
    monkeypatch.setattr(OlmoeExperts, "forward", lambda *inputs: 2 * MixtralExperts.forward(*inputs))
    with pytest.raises(ModelingError, match=r"rounds the inputs of .*experts.*, which this type's own experts cannot"):
        load(folder)
