"""Tiny checkpoints of the families that keep more than keys and values."""

import torch

from tests.support.tiny import Tiny, load_oracle, save_tiny

_COMMON = {"vocab_size": 128, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 1024}
_QWEN = _COMMON | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "num_key_value_heads": 2,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
}
_AXES = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25, "mrope_section": [2, 1, 1]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_QWEN_EXPERTS = _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48}
# With few indexer heads many scores are exactly 0, and transformers breaks such ties differently from call to call.
_DEEPSEEK = _COMMON | _EXPERTS | {"n_routed_experts": 4, "q_lora_rank": 32, "qk_rope_head_dim": 8}
_DEEPSEEK |= {"index_n_heads": 32, "index_head_dim": 16}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}

_QWEN4 = _QWEN | {"rope_parameters": _AXES, "hc_count": 3, "hc_lowrank": 24, "indexer_kv_heads": 1}
_QWEN4 |= {"indexer_n_heads": 32, "indexer_head_dim": 16, "indexer_budget": 8, "indexer_compress_ratio": 4}
NGRAMS = {"ple_layer_ids": [1], "ple_embed_dim": 32, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
NGRAMS |= {"make_ngram_vocab_size_divisible_by": 8, "split_ngram_parts": 5, "eos_token_id": 9}

CONFIGS = {
    "qwen3_5_text": _QWEN | {"intermediate_size": 96, "rope_parameters": _AXES},
    "qwen3_5_moe_text": _QWEN | _QWEN_EXPERTS | {"rope_parameters": _AXES},
    "qwen3_next": _QWEN | _QWEN_EXPERTS | {"intermediate_size": 96, "mlp_only_layers": [1], "norm_topk_prob": False},
    "qwen4_text": _QWEN4 | {"intermediate_size": 96},
    "qwen4_moe_text": _QWEN4
    | _QWEN_EXPERTS
    | {"norm_topk_prob": False, "layer_types": ["linear_attention"] * 2 + ["full_attention"]},
    "qwen4_exp_text": _QWEN4 | _QWEN_EXPERTS | NGRAMS | {"output_gate_type": "sigmoid"},
    "deepseek_v32": _DEEPSEEK
    | {
        "num_hidden_layers": 2,
        "num_key_value_heads": 4,
        "intermediate_size": 96,
        "first_k_dense_replace": 1,
        "n_group": 2,
        "topk_group": 1,
        "kv_lora_rank": 24,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
        "index_topk": 8,
        "rope_parameters": _YARN | {"rope_theta": 1e4, "mscale": 1.0, "mscale_all_dim": 0.7},
    },
    "deepseek_v4": _DEEPSEEK
    | {
        "num_hidden_layers": 3,
        "compress_ratios": [0, 4, 128],
        "num_hash_layers": 1,
        "head_dim": 32,
        "o_groups": 2,
        "o_lora_rank": 16,
        "sliding_window": 8,
        "index_topk": 4,
        "hc_mult": 3,
        "swiglu_limit": 2.0,
        "rope_parameters": _YARN,
    },
}
_HYBRID = _COMMON | {"num_hidden_layers": 2, "num_key_value_heads": 2, "intermediate_size": 96, "pad_token_id": None}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 8, "mamba_n_groups": 2, "mamba_chunk_size": 16}
_LFM2 = _HYBRID | {"layer_types": ["conv", "full_attention"]}
_MIXED = {"layer_types": ["linear_attention", "full_attention"]}
_GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0}
_FALCON = {f"{key}_multiplier": 0.6 + i / 10 for i, key in enumerate(("key", "lm_head", "ssm_in", "ssm_out"))}
_FALCON |= {"embedding_multiplier": 2.0, "attention_in_multiplier": 1.2, "attention_out_multiplier": 0.4}
_FALCON |= {"mlp_multipliers": [0.7, 0.3], "ssm_multipliers": [0.9, 1.1, 0.7, 1.3, 0.5], "mamba_d_ssm": 96}
GLM_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
GLM_TOWER |= {"out_hidden_size": 64, "projection_intermediate_size": 48}
HYBRIDS = {
    "lfm2": _LFM2 | {"conv_bias": True, "block_multiple_of": 24},
    "lfm2_moe": _LFM2 | _EXPERTS | {"num_experts": 4, "num_dense_layers": 1, "routed_scaling_factor": 1.5},
    "lfm3": _HYBRID
    | {"layer_types": ["conv", "full_attention", "sliding_attention"], "num_hidden_layers": 3, "sliding_window": 9}
    | {"head_dim": 32, "conv_bias": True, "bos_token_id": 1, "eos_token_id": 2},
    "olmo_hybrid": _HYBRID | _MIXED | {"linear_num_key_heads": 2, "linear_key_head_dim": 16, "eos_token_id": 2},
    "bamba": _HYBRID | _MAMBA | {"attn_layer_indices": [1], "mamba_proj_bias": True},
    "granitemoehybrid": _HYBRID | _MAMBA | _MIXED | _GRANITE | {"num_local_experts": 4, "shared_intermediate_size": 48},
    "falcon_h1": _HYBRID | _MAMBA | _FALCON | {"mamba_n_groups": 1, "time_step_limit": [0.1, 2.0]},
    "nemotron_h": _HYBRID
    | _EXPERTS
    | {"hybrid_override_pattern": "M-*E", "num_hidden_layers": 4, "head_dim": 16, "chunk_size": 16}
    | {"mamba_num_heads": 8, "mamba_head_dim": 12, "ssm_state_size": 8, "n_groups": 2, "time_step_min": 0.05}
    | {"n_routed_experts": 4, "moe_shared_expert_intermediate_size": 48, "moe_latent_size": 24},
    "mamba2": {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 2, "num_heads": 8, "head_dim": 16}
    | {"state_size": 8, "n_groups": 2, "chunk_size": 16},
    "kimi_linear": _HYBRID
    | _MIXED
    | _EXPERTS
    | {"num_key_value_heads": 4, "num_local_experts": 4, "linear_num_heads": 4, "linear_head_dim": 16}
    | {"kv_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 12}
    | {"bos_token_id": 1, "eos_token_id": 2},
    "glm5_next": _HYBRID
    | _DEEPSEEK
    | {"layer_types": ["linear_attention", "full_attention", "full_attention"], "index_topk_pattern": "FFS"}
    | {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "sparse", "dense"], "num_key_value_heads": 4}
    | {"kv_lora_rank": 24, "qk_nope_head_dim": 16, "qk_rope_head_dim": 0, "v_head_dim": 12, "rms_norm_eps": 1e-2}
    | {"linear_num_heads": 4, "linear_head_dim": 16, "index_topk": 8, "index_kpool": 4, "hc_mult": 3}
    | {"swiglu_limit": 2.0, "vision_config": GLM_TOWER},
}
"""With a short convolution, Mamba-2 or a decay per channel."""
ONE_OF_EACH_HYBRID = ["lfm2", "nemotron_h", "kimi_linear", "glm5_next"]
FAMILIES = list(CONFIGS)
ONE_OF_EACH_KIND = ["qwen3_5_text", "deepseek_v32", "deepseek_v4", "qwen4_exp_text"]


class TinyV4(Tiny):
    """transformers loads V4's norms and some projections in float32, and then cannot run it in a 16-bit dtype."""

    @torch.no_grad()
    def logits(self, ids, dtype=torch.float32, device="cpu"):
        if dtype == torch.float32:
            return super().logits(ids)
        model = load_oracle(self.folder, dtype).to(device)
        for name, parameter in model.named_parameters():
            if name.endswith(".weight"):
                parameter.data = parameter.data.to(dtype)
        return model(torch.tensor([list(ids)], device=device), use_cache=False).logits[0].float().cpu()


@torch.no_grad()
def save_stateful(folder, family, **changes):
    """Heads that remember for long, so that a lost state shows, and a routing table that is not all zeros."""
    tiny = save_tiny(folder, {"model_type": family, **(CONFIGS | HYBRIDS)[family], **changes})
    generator = torch.Generator().manual_seed(1)
    for name, tensor in tiny.oracle.state_dict().items():
        if family == "glm5_next" and name.endswith(("A_log", "dt_bias")):  # Its decay is a sigmoid of their product.
            tensor.uniform_(*((-0.5, 0.5) if name.endswith("A_log") else (-8, -3)), generator=generator)
        elif name.endswith("A_log"):
            tensor.uniform_(-5, -1, generator=generator)
        elif name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), 4, generator=generator).argsort()[:, : tensor.shape[1]])
    tiny.oracle.save_pretrained(folder)
    return TinyV4(tiny.folder, tiny.oracle) if family == "deepseek_v4" else tiny
