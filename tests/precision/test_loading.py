"""`quantize=`, what works on top of packed weights, and what is refused."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file

import modeling
from modeling import ModelingError
from modeling.cli import main
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.quantisation import Scheme
from tests.support.adapters import save_adapter
from tests.support.agreement import assert_close
from tests.support.families import CONFIGS, make
from tests.support.quantised import FP8, GPTQ, compressed_tensors, configure, quantise, save
from tests.support.setups import GPU_FLOAT32, TORCH, load
from tests.support.tiny import LLAMA, save_tiny, tokens

PROMPT = tokens(20, 1)


def logits(lm, **options):
    return lm(torch.tensor([PROMPT]), **options).logits[0]


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize("name", ["int8", "fp8", "int4"])
def test_quantize_rounds_each_weight_to_a_nearest_code(name, setup, tmp_path):
    tiny = make("mixtral", tmp_path)
    with load(tiny.folder, setup, quantize=name) as lm, load(tiny.folder, setup) as plain:
        packed = {key: weight for key, weight in lm.model.named_parameters() if isinstance(weight, PackedWeight)}
        assert len(packed) == 8 and not any("lm_head" in key for key in packed)
        for key, weight in packed.items():
            exact = plain.model.get_parameter(key)
            peak, span = exact.abs().amax(-1, True), exact.amax(-1, True) - exact.amin(-1, True)
            half_step = {"int8": peak / 254, "fp8": exact.abs() / 16 + peak / 448 / 1024, "int4": span / 30 * 1.15}
            assert ((weight.float() - exact).abs() <= half_step[name] * 1.001).all()
            assert weight.packed_bytes <= weight.numel() * (0.6 if name == "int4" else 1.07)
            exact.copy_(weight.float())
        assert_close(logits(lm), logits(plain).cpu())
        assert "quantised: " in lm.explain()


def test_update_weights_rounds_the_new_values_and_drops_the_cache(llama, tmp_path):
    other = save_tiny(tmp_path, LLAMA, seed=1)
    with load(llama.folder, quantize="int4") as lm, load(other.folder, quantize="int4") as wanted:
        lm.score([(PROMPT, [5])])
        lm.update_weights(other.oracle.state_dict())
        assert lm.score([(PROMPT, [5])]) == wanted.score([(PROMPT, [5])])


@pytest.mark.parametrize("setup", [TORCH, GPU_FLOAT32])
@pytest.mark.parametrize(("merge", "dora"), [(False, False), (False, True), (True, True)])
def test_adapters_on_a_quantised_base(merge, dora, setup, llama, tmp_path):
    folder, plain = quantise(llama, "gptq-act-order", tmp_path)
    adapted = save_adapter(plain.folder, tmp_path / "adapter", use_dora=dora)
    with load(folder, setup) as lm:
        with pytest.warns(UserWarning, match="was trained on"):
            lm.load_adapter(adapted.folder, merge=merge)
        (out,) = lm.complete([PROMPT], max_new_tokens=3, logprobs=True, ignore_eos=True)
        assert_close(torch.tensor(out.logprobs), adapted.logprobs(PROMPT, out.token_ids))
        assert_close(logits(lm, adapter=None), plain.logits(PROMPT))


@pytest.mark.parametrize("scheme", [Scheme("uint4", 32, zeros=True), Scheme("e4m3", 48), Scheme("uint8")], ids=str)
def test_a_cut_of_a_packed_weight_is_that_of_its_values(scheme):
    weight = PackedWeight.blank((3, 10, 100), scheme, False, torch.float32, "cpu").copy_(torch.randn(3, 10, 100))
    values = weight.float()
    for index in ((1,), (slice(1, 3), slice(2, 7)), (..., slice(40, 100)), (2, slice(None), slice(0, 50))):
        assert isinstance(weight[index], PackedWeight) and torch.equal(weight[index].float(), values[index])
    assert torch.equal(weight[..., 3:50], values[..., 3:50]) and torch.equal(weight.mT, values.mT)
    with pytest.raises(TypeError, match="in place"):
        weight.mul_(2)


def test_scales_in_another_shard_and_filler_biases(llama, tmp_path):
    folder, plain = quantise(llama, "gptq", tmp_path)
    tensors = load_file(folder / "model.safetensors") | {"model.layers.0.mlp.up_proj.bias": torch.zeros(96)}
    homes = {key: f"model-0000{1 + key.endswith('.scales')}-of-00002.safetensors" for key in tensors}
    for shard in set(homes.values()):
        save(folder, {key: tensor for key, tensor in tensors.items() if homes[key] == shard}, shard)
    (folder / "model.safetensors").unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with load(folder) as lm:
        assert_close(logits(lm), plain.logits(PROMPT))


@pytest.mark.parametrize(
    ("name", "ending", "change", "message"),
    [
        ("fp8-block", "weight_scale_inv", None, "one tensor of scales"),
        ("fp8-block", "weight_scale_inv", lambda scales: scales[:1], r"weight_scale_inv is \[1, 2\]"),
        ("fp8-block", "weight", lambda qweight: torch.full_like(qweight, torch.nan), "NaN"),
        ("fp8-block", "weight", lambda qweight: qweight.to(torch.float8_e5m2), "e5m2|no place"),
        ("fp8-block", "weight", lambda qweight: qweight.to(torch.int8), "weight_scale_inv is"),
        ("awq", "qzeros", None, "lacks its model.layers.0.mlp.up_proj.qzeros"),
        ("awq", "scales", lambda scales: scales.T, "scales is"),
        ("awq", "qweight", lambda words: words.flatten(), "cannot be read"),
        ("gptq-act-order", "g_idx", lambda groups: groups.clamp(max=2), "g_idx"),
        ("gptq-act-order", "g_idx", None, "g_idx"),
        ("gptq", "bias", lambda _: torch.ones(96), "no place"),
    ],
)
def test_damaged_tensors_are_named(name, ending, change, message, llama, tmp_path):
    folder, key = quantise(llama, name, tmp_path)[0], f"model.layers.0.mlp.up_proj.{ending}"
    tensors = load_file(folder / "model.safetensors")
    old = tensors.pop(key, None)
    save(folder, tensors | ({key: change(old)} if change else {}))
    with pytest.raises(ModelingError, match=message):
        load(folder)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        (GPTQ | {"bits": 3}, "bits=3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"checkpoint_format": "gptq_v2", "format": "gptq"}, "disagree"),
        (GPTQ | {"dynamic": {"+:.*down_proj": {"bits": 8}}}, "dynamic"),
        (GPTQ | {"rotation": "hadamard"}, "'rotation'"),
        (FP8 | {"moe_quant_algo": "NVFP4"}, "'moe_quant_algo'"),
        (FP8 | {"format": "float8_e5m2"}, "float8_e5m2"),
        ({"quant_method": "mxfp4", "block": 16}, "'block'"),
        (compressed_tensors(strategy="channel", sub_block_structure=[1, 8]), "'sub_block_structure'"),
        (GPTQ | {"group_size": 0}, "group_size"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, "gemv"),
        (FP8 | {"activation_scheme": "delayed"}, "delayed"),
        (FP8 | {"fmt": "e5m2"}, "e5m2"),
        (FP8 | {"weight_block_size": [128]}, "weight_block_size"),
        (compressed_tensors(strategy="channel") | {"format": "pack-quantized"}, "input_activations"),
        (compressed_tensors(strategy="channel") | {"format": "mxfp4-pack-quantized"}, "mxfp4"),
        (compressed_tensors(strategy="channel", type="int"), "type='int'"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "fp4"}, "'fp4'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_algo": "MIXED_PRECISION"}, "MIXED_PRECISION"),
        ("fp8", "must be an object"),
    ],
)
def test_other_variants_are_refused_by_name(settings, message):
    with pytest.raises(ModelingError, match=re.escape(message)):
        modeling.from_config(LLAMA | {"quantization_config": settings}, device="cpu")


def test_options_that_do_not_go_together(llama, tmp_path):
    folder = quantise(llama, "awq", tmp_path)[0]
    for option in ({"quantize": "int3"}, {"quantize": ["int8"]}, {"kv_cache_dtype": "int8"}):
        with pytest.raises(ModelingError, match=next(iter(option))):
            load(llama.folder, **option)
    with pytest.raises(ModelingError, match="awq already"):
        load(folder, quantize="int8")
    with load(folder) as lm, pytest.raises(ModelingError, match="quantised as awq"):
        lm.update_weights(llama.folder)
    with load(llama.folder) as lm, pytest.raises(ModelingError, match="is quantised"):
        lm.update_weights(folder)
    configure(shutil.copytree(folder, tmp_path / "undeclared"), quantization_config=None)
    with pytest.raises(ModelingError, match="no place"):
        load(tmp_path / "undeclared")


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (LLAMA, {"quantize": "int4", "kv_cache_dtype": "fp8_e4m3"}),
        (CONFIGS["gpt_oss"] | {"quantization_config": {"quant_method": "mxfp4"}}, {}),
    ],
)
def test_plan_counts_what_a_loaded_model_holds(config, options, tmp_path, capsys):
    (path := tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    main(["plan", str(path), "--json", "--device=cpu", *(f"--{k.replace('_', '-')}={v}" for k, v in options.items())])
    found = json.loads(capsys.readouterr().out)
    with modeling.from_config(path, device="cpu", max_cache_tokens=64, **options) as lm:
        held = [part for p in lm.model.parameters() for part in getattr(p, "parts", [p]) if part is not None]
        assert found["weight_bytes"] == sum(part.nbytes for part in held) < 4 * found["parameters"]
        assert logits(lm).isfinite().all()
    assert not options or found["cache_bytes_per_token"] == 2 * 2 * 2 * 16


@pytest.mark.slow
def test_eight_bits_cost_smollm2_under_three_percent_of_perplexity():
    from benchmarks.suites.precision_quality import perplexity

    exact = perplexity(topic_names=("types",))
    for options in ({"quantize": "int8"}, {"quantize": "fp8"}, {"kv_cache_dtype": "fp8_e4m3"}):
        assert exact != perplexity(topic_names=("types",), **options) == pytest.approx(exact, rel=0.03)
