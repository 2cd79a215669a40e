"""The shapes of published models, to be given random weights."""

from collections.abc import Mapping
from typing import Any


def _shape(
    kind: str, vocabulary: int, hidden: int, width: int, layers: int, heads: int, **other_keys: Any
) -> Mapping[str, Any]:
    sizes = {"vocab_size": vocabulary, "hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": layers}
    heads_ = {"num_attention_heads": heads, "num_key_value_heads": 8, "max_position_embeddings": 131072}
    return {"model_type": kind, "dtype": "bfloat16", **sizes, **heads_, **other_keys}


LLAMA_8B = _shape("llama", 128256, 4096, 14336, 32, 32)
LLAMA_1B = _shape("llama", 128256, 2048, 8192, 16, 32, tie_word_embeddings=True)
SMOLLM2_135M = _shape("llama", 49152, 576, 1536, 30, 9, num_key_value_heads=3, tie_word_embeddings=True)
QWEN3_8B = _shape("qwen3", 151936, 4096, 12288, 36, 32, head_dim=128)
DSPARK_8B = {
    **QWEN3_8B, "architectures": ["Qwen3DSparkModel"], "num_hidden_layers": 5, "num_target_layers": 36,
    "target_layer_ids": [1, 9, 17, 25, 33], "block_size": 7, "mask_token_id": 151669, "markov_rank": 256,
    "markov_head_type": "vanilla", "enable_confidence_head": True, "confidence_head_with_markov": True,
}  # fmt: skip
GEMMA2_9B = _shape("gemma2", 256000, 3584, 14336, 42, 16, head_dim=256, max_position_embeddings=8192)
QWEN3_06B = _shape("qwen3", 151936, 1024, 3072, 28, 16, head_dim=128, tie_word_embeddings=True)
QWEN3_30B_A3B = _shape(
    "qwen3_moe", 151936, 2048, 6144, 48, 32, num_key_value_heads=4, head_dim=128,
    num_experts=128, num_experts_per_tok=8, moe_intermediate_size=768, norm_topk_prob=True,
)  # fmt: skip
GPT_OSS_20B = _shape(
    "gpt_oss", 201088, 2880, 2880, 24, 64, head_dim=64, sliding_window=128,
    num_local_experts=32, num_experts_per_tok=4, quantization_config={"quant_method": "mxfp4"},
)  # fmt: skip
QWEN35_08B = _shape(
    "qwen3_5_text", 248320, 1024, 3584, 24, 8, num_key_value_heads=2, head_dim=256, linear_num_value_heads=16,
    tie_word_embeddings=True,
)  # fmt: skip
QWEN35_9B = {"model_type": "qwen3_5_text", "dtype": "bfloat16", "max_position_embeddings": 262144}
QWEN4_35B_A3B = {
    "model_type": "qwen4_moe_text", "dtype": "bfloat16", "max_position_embeddings": 262144,
    "num_experts": 256, "num_experts_per_tok": 8, "output_gate_type": "sigmoid",
}  # fmt: skip
"""transformers' defaults for Qwen4 with MoE, but for the experts, which are as many as Qwen3.5-35B-A3B has."""

MODELS: dict[str, tuple[Mapping[str, Any], dict[str, Any]]] = {
    "8b": (LLAMA_8B, {}),
    "8b-int4": (LLAMA_8B, {"quantize": "int4"}),
    "8b-int8": (LLAMA_8B, {"quantize": "int8"}),
    "8b-fp8": (LLAMA_8B, {"quantize": "fp8"}),
    "8b-fp8-kv8": (LLAMA_8B, {"quantize": "fp8", "kv_cache_dtype": "fp8_e4m3"}),
    "0.6b": (QWEN3_06B, {}),
    "1b": (LLAMA_1B, {}),
    "qwen3-8b": (QWEN3_8B, {}),
    "gemma2-9b": (GEMMA2_9B, {}),
    "gpt-oss-20b": (GPT_OSS_20B, {}),
    "qwen3-30b-a3b": (QWEN3_30B_A3B, {}),
    "qwen3.5-9b": (QWEN35_9B, {}),
    "qwen4-35b-a3b": (QWEN4_35B_A3B, {}),
    "qwen4-35b-a3b-cut": (QWEN4_35B_A3B | {"num_hidden_layers": 24}, {"memory_fraction": 0.8}),
}
"""For `--models`: a shape, and the options that it is loaded with."""
