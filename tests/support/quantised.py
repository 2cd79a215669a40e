"""Tiny checkpoints in each published format, beside a plain one with the values that the format defines.

The packing here is written element by element from the formats' definitions, and shares no code with the package.
"""

import json
import re
import shutil
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from tests.support.tiny import load_oracle

PROJECTIONS = r"(proj|proj_with_mqa|\.w[123]|\.wq_[ab]|\.wkv|\.wo_[ab]|c_attn|c_fc)\.weight$"


def words(values, order=range(8)):
    """Each eight values of the last axis as an int32, the one at order[0] in its lowest bits."""
    groups = values.long().unflatten(-1, (-1, 8))
    return sum(groups[..., column] << 4 * place for place, column in enumerate(order)).int()


def fp8(stem, weight, block=None, ending="weight_scale_inv", exponents=False):
    rows, columns = block or (1, weight.shape[1])
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], (rows, columns), ceil_mode=True)[0]
    scales = peaks / 448 * (1 + torch.rand(peaks.shape))
    scales = scales.log2().ceil().exp2() if exponents else scales
    each = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)[: weight.shape[0], : weight.shape[1]]
    qweight = (weight / each).to(torch.float8_e4m3fn)
    scales = scales.to(torch.float8_e8m0fnu) if exponents else scales
    return {f"{stem}.weight": qweight, f"{stem}.{ending}": scales}, qweight.float() * each


def _four_bits(inputs, outputs, groups, lowest_zero=0):
    """Random codes of [in, out], with scales that keep the size of a tiny model's weights."""
    count = int(groups.max()) + 1
    qweight, zeros = torch.randint(16, (inputs, outputs)), torch.randint(lowest_zero, 16, (count, outputs))
    scales = (0.02 + 0.03 * torch.rand(count, outputs)).half()
    return qweight, zeros, scales, ((qweight - zeros[groups]) * scales.float()[groups]).T.contiguous()


def awq(stem, weight, group=32):
    (outputs, inputs), order = weight.shape, (0, 2, 4, 6, 1, 3, 5, 7)
    qweight, zeros, scales, values = _four_bits(inputs, outputs, torch.arange(inputs) // group)
    tensors = {"qweight": words(qweight, order), "qzeros": words(zeros, order), "scales": scales}
    return {f"{stem}.{name}": tensor for name, tensor in tensors.items()}, values


def gptq(stem, weight, group=32, shuffle=None):
    """`shuffle` gives, for a layer's name, the seed of its act-order."""
    outputs, inputs = weight.shape
    groups = torch.arange(inputs) // (inputs if group == -1 else group)
    if shuffle:
        groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(shuffle(stem)))]
    qweight, zeros, scales, values = _four_bits(inputs, outputs, groups, lowest_zero=1)
    tensors = {"qweight": words(qweight.T).T, "qzeros": words(zeros - 1), "scales": scales, "g_idx": groups.int()}
    return {f"{stem}.{name}": tensor for name, tensor in tensors.items()}, values


def w4a16(stem, weight):
    outputs, inputs = weight.shape
    qweight, zeros, scales, values = _four_bits(inputs, outputs, torch.arange(inputs) // 32)
    tensors = {"packed": words(qweight.T), "zero_point": words(zeros).T, "scale": scales.T}
    return {f"{stem}.weight_{name}": tensor for name, tensor in tensors.items()}, values


def _fp4(*rows, inputs):
    qweight = torch.randint(256, (*rows, inputs // 2), dtype=torch.uint8)
    return qweight, torch.randint(122, 125, (*rows, inputs // 32), dtype=torch.uint8)


def mxfp4(stem, weight):
    experts, inputs, outputs = weight.shape
    qweight, scales = _fp4(experts, outputs, inputs=inputs)
    blocks = qweight.unflatten(-1, (-1, 16))
    values = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).float()
    return {f"{stem}_blocks": blocks, f"{stem}_scales": scales}, values


def deepseek_v4(stem, weight):
    if ".experts." not in stem:
        return fp8(stem, weight, (32, 32), "scale", exponents=True)
    qweight, scales = _fp4(len(weight), inputs=weight.shape[1])
    qweight, scales = qweight.view(torch.int8), scales.view(torch.float8_e8m0fnu)
    values = Fp8Dequantize(None)._dequantize_one(qweight, scales, torch.float32)
    return {f"{stem}.weight": qweight, f"{stem}.scale": scales}, values


def by_input(stem):
    """Layers that read the same input share an act-order, as they do when GPTQ makes them."""
    return sum(re.sub(r"[qkv]_proj|gate_proj|up_proj|w[13]$", "", stem).encode())


def compressed_tensors(**weights):
    inputs = {"type": "float", "num_bits": 8, "dynamic": True, "strategy": "token"}
    group = {"targets": ["Linear"], "weights": {"type": "float", "num_bits": 8, **weights}, "input_activations": inputs}
    return {"quant_method": "compressed-tensors", "format": "float-quantized", "config_groups": {"group_0": group}}


def _with(function, **settings):
    return lambda stem, weight: function(stem, weight, **settings)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [48, 48]}
FP8_TABLE = FP8 | {"modules_to_convert": ["ngram_embedding"]}
INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": False}
W4A16 = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"0": {"weights": INT4}}}
FP8_WEIGHTS = compressed_tensors(strategy="block", block_structure=[48, 48])
FP8_WEIGHTS["config_groups"]["group_0"]["input_activations"] = None
FORMATS = {
    "w4a16": (W4A16, w4a16),
    "fp8-block": (FP8, _with(fp8, block=(48, 48))),
    "fp8-block-weights": (FP8_WEIGHTS, _with(fp8, block=(48, 48), ending="weight_scale")),
    "fp8-channel": (compressed_tensors(strategy="channel"), _with(fp8, ending="weight_scale")),
    "fp8-compressed-block": (
        compressed_tensors(strategy="block", block_structure=[32, 128]),
        _with(fp8, block=(32, 128), ending="weight_scale"),
    ),
    "fp8-tensor": ({"quant_method": "fp8"}, lambda stem, weight: fp8(stem, weight, weight.shape, "weight_scale")),
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}, awq),
    "gptq": (GPTQ | {"group_size": 64}, _with(gptq, group=64)),
    "gptq-whole-rows": (GPTQ | {"group_size": -1}, _with(gptq, group=-1)),
    "gptq-act-order": (GPTQ | {"desc_act": True, "group_size": 16}, _with(gptq, group=16, shuffle=by_input)),
    "gptq-own-orders": (GPTQ | {"desc_act": True}, _with(gptq, shuffle=lambda stem: sum(stem.encode()))),
    "mxfp4": ({"quant_method": "mxfp4"}, mxfp4),
    "deepseek-v4": (FP8 | {"weight_block_size": [32, 32], "scale_fmt": "ue8m0"}, deepseek_v4),
}


def quantise(tiny, name, folder, pattern=None):
    """The folder of `tiny` in the format `name`, and a `Tiny` with the same values, unpacked."""
    (settings, pack), packed, plain = FORMATS[name], {}, {}
    pattern = pattern or (r"experts\.\w+_proj$" if name == "mxfp4" else PROJECTIONS)
    conv1d = tiny.oracle.config.model_type == "gpt2"
    torch.manual_seed(0)
    for key, weight in load_file(tiny.folder / "model.safetensors").items():
        tensors, values = {key: weight}, weight
        if re.search(pattern, key):
            tensors, values = pack(key.removesuffix(".weight"), weight.T if conv1d else weight)
            values = values.T if conv1d else values
        packed, plain[key] = packed | tensors, values
    for place, tensors in (("packed", packed), ("plain", plain)):
        shutil.copytree(tiny.folder, folder / place)
        save(folder / place, tensors)
    configure(folder / "packed", quantization_config=settings)
    return folder / "packed", replace(tiny, folder=folder / "plain", oracle=load_oracle(folder / "plain"))


def with_fp8_table(weights, scale=0.003):
    """Qwen4's n-gram tables as its FP8 checkpoints store them, with one scale each."""
    shards = {name: (rows / scale).to(torch.float8_e4m3fn) for name, rows in weights.items() if ".shard_" in name}
    return weights | shards | {name.partition("shard_")[0] + "weight_scale": torch.tensor([scale]) for name in shards}


def save(folder, tensors, name="model.safetensors"):
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, folder / name, {"format": "pt"})


def configure(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))
