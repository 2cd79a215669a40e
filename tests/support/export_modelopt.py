"""Writes tests/golden/modelopt. It needs nvidia-modelopt: `python -m tests.support.export_modelopt`."""

import copy
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

GOLDEN = Path(__file__).parents[1] / "golden" / "modelopt" / "mixed"
SHAPE = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "moe_intermediate_size": 32, "head_dim": 16}
SHAPE |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}
SHAPE |= {"num_experts": 4, "num_experts_per_tok": 2, "mlp_only_layers": [0]}
FP8 = {"num_bits": (4, 3), "axis": None}
NVFP4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
QUANTISERS = {
    "*self_attn.*_proj.weight_quantizer": FP8,
    "*self_attn.*_proj.input_quantizer": FP8,
    "*layers.0.mlp.*weight_quantizer*": NVFP4,
    "*layers.0.mlp.*input_quantizer": NVFP4,
    "*experts*weight_quantizer*": NVFP4,
    "*lm_head.weight_quantizer": NVFP4,
}


def dequantised(name, stored):
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    codes, scale = stored[name], stored.get(f"{name}_scale")
    if codes.dtype != torch.uint8:
        return codes if scale is None else FP8QTensor(codes.shape, torch.float32, codes).dequantize(scale=scale)
    weight = NVFP4QTensor(torch.Size([len(codes), 2 * codes.shape[1]]), torch.float32, codes)
    return weight.dequantize(scale=scale, double_scale=stored[f"{name}_scale_2"], block_sizes={-1: 16})


@torch.no_grad()
def main():
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3_moe", **SHAPE)).eval()
    model.config.architectures = [type(model).__name__]
    rules = [{"quantizer_name": name, "cfg": copy.deepcopy(rule)} for name, rule in QUANTISERS.items()]
    settings = {"quant_cfg": [{"quantizer_name": "*", "enable": False}, *rules], "algorithm": "max"}
    mtq.quantize(model, settings, lambda model: model(torch.randint(64, (8, 32))))
    export_hf_checkpoint(model, export_dir=GOLDEN)
    (GOLDEN / "generation_config.json").unlink()
    stored = load_file(GOLDEN / "model.safetensors")
    weights = {name: dequantised(name, stored) for name in stored if name.endswith(".weight")}
    save_file(weights, GOLDEN.parent / "dequantised.safetensors")


if __name__ == "__main__":
    main()
