"""Each format against transformers on its unpacked weights. No width is a multiple of every block or group."""

from types import SimpleNamespace

import pytest
import torch

from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.quantisation import Scheme
from tests.support.agreement import assert_agrees, assert_close
from tests.support.families import make, make_without_choice
from tests.support.quantised import quantise
from tests.support.setups import GPU_BFLOAT16, GPU_FLOAT32, INTERPRETED, TORCH, load, on_gpu
from tests.support.stateful import save_stateful
from tests.support.tiny import LLAMA, save_tiny, tokens

pytestmark = pytest.mark.usefixtures("without_rounding")
DENSE = ["fp8-block", "fp8-channel", "fp8-compressed-block", "fp8-tensor", "awq", "gptq", "gptq-whole-rows"]
CASES = [("llama", name) for name in (*DENSE, "gptq-act-order")]
CASES += [("qwen3_moe", "awq"), ("mixtral", "gptq-act-order"), ("deepseek_v3", "fp8-block"), ("gpt_oss", "mxfp4")]
CASES += [("gpt2", "gptq"), ("gpt_bigcode", "awq"), ("qwen3_moe", "w4a16")]
ROUNDED_INPUTS = 0.15
"""The bound on the logits' relative error where a product's inputs are rounded to e4m3, of 4 significant bits."""


def served_from(folder, plain):
    return SimpleNamespace(folder=folder, logits=plain.logits, logprobs=plain.logprobs)


def packed_names(lm):
    return [name for name, parameter in lm.model.named_parameters() if isinstance(parameter, PackedWeight)]


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32, GPU_BFLOAT16])
@pytest.mark.parametrize(("family", "name"), CASES)
def test_a_format_equals_its_unpacked_weights(family, name, setup, tmp_path):
    """In 16 bits more tokens are decoded: among a few dozen, a single one can outweigh the error of all the rest."""
    maker, steps = (make_without_choice, 60) if setup.get("dtype") == torch.bfloat16 else (make, 12)
    folder, plain = quantise(maker(family, tmp_path / "tiny"), name, tmp_path)
    assert_agrees(served_from(folder, plain), setup, steps=steps)
    with load(folder, setup) as lm:
        wanted = [key for key, _ in lm.model.named_parameters() if key.endswith(("_proj.weight", "_proj"))]
        wanted = [key for key in wanted if "kv_b_proj" not in key and (name != "mxfp4" or "experts" in key)]
        assert packed_names(lm) == wanted
        assert lm.model.parameter_count == plain.oracle.num_parameters()


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
def test_deepseek_v4_as_published(setup, tmp_path):
    tiny = save_stateful(tmp_path / "tiny", "deepseek_v4", moe_intermediate_size=32)
    pattern = r"(\.w[123]|\.wq_[ab]|attn\.wkv|\.wo_[ab]|q_b_proj)\.weight$"
    folder, plain = quantise(tiny, "deepseek-v4", tmp_path, pattern)
    with load(folder, setup) as lm:
        assert_close(lm(torch.tensor([prompt := tokens(40, 1)])).logits[0], plain.logits(prompt))
        assert "as e2m1" in lm.explain() and "as e4m3" in lm.explain()


@pytest.mark.parametrize(("name", "pattern"), [("gptq-own-orders", None), ("awq", r"(q|down)_proj\.weight$")])
def test_segments_that_cannot_share_a_product_are_unpacked(name, pattern, llama, tmp_path):
    folder, plain = quantise(llama, name, tmp_path, pattern)
    with load(folder) as lm:
        assert_close(lm(torch.tensor([prompt := tokens(20, 1)])).logits[0], plain.logits(prompt))
        assert "layers.0.mlp.down_proj.weight" in packed_names(lm)
        assert "layers.0.self_attn.qkv_proj.weight" not in packed_names(lm)


@pytest.mark.slow
@pytest.mark.parametrize("setup", [INTERPRETED])
def test_packed_experts_and_linears_in_the_interpreter(setup, tmp_path):
    folder, plain = quantise(make("mixtral", tmp_path / "tiny"), "gptq-act-order", tmp_path)
    with load(folder, setup) as lm:
        (out,) = lm.complete([prompt := tokens(9, 1)], max_new_tokens=2, logprobs=True, ignore_eos=True)
        assert_close(torch.tensor(out.logprobs), plain.logprobs(prompt, out.token_ids))


@pytest.mark.parametrize("setup", [on_gpu("bfloat16", dtype=torch.bfloat16), on_gpu("float16", dtype=torch.float16)])
def test_fp8_with_rounded_inputs_stays_within_its_bound(setup, tmp_path):
    tiny = save_tiny(tmp_path / "tiny", LLAMA | {"hidden_size": 160, "intermediate_size": 328})
    with torch.no_grad():
        for parameter in tiny.oracle.parameters():
            parameter *= 0.4 if parameter.dim() == 2 else 1
    tiny.oracle.save_pretrained(tiny.folder)
    folder, plain = quantise(tiny, "fp8-channel", tmp_path)
    with load(folder, setup) as lm:
        found, exact = lm(torch.tensor([prompt := tokens(150, 1)])).logits[0].float().cpu(), plain.logits(prompt)
    assert (found - exact).norm() <= ROUNDED_INPUTS * exact.norm()


@pytest.mark.parametrize("inputs", [256, 200, 33])
def test_interleaving_keeps_the_values_whether_codes_are_copied_or_rounded(inputs):
    scheme, values = Scheme("uint4", 64, zeros=True), torch.randn(3, 6, inputs)
    plain, copied, rounded = (
        PackedWeight.blank(values.shape, scheme._replace(interleaved=interleaved), False, values.dtype, "cpu")
        for interleaved in (False, True, True)
    )
    plain.copy_(values)
    for weight in (copied.copy_(plain), rounded.copy_(values)):
        assert not torch.equal(weight.parts.qweight, plain.parts.qweight)
        assert torch.equal(weight.unpacked(), plain.unpacked())
        assert torch.equal(weight[1, 2:5, 8:24], plain.unpacked()[1, 2:5, 8:24])
