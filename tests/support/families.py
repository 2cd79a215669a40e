"""A tiny checkpoint of every family, with its oracle."""

import functools
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

import modeling
from tests.support.tiny import GPT2, LLAMA, Tiny, save_tiny

GOLDEN = Path(__file__).parents[1] / "golden"


def like_llama(model_type, **changes):
    return LLAMA | {"model_type": model_type, "vocab_size": 128, "pad_token_id": None} | changes


YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 256}
GEMMA2 = {"head_dim": 32, "sliding_window": 9, "query_pre_attn_scalar": 20, "final_logit_softcapping": 4.0}
DEEPSEEK = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 48,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
    "v_head_dim": 24,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 1.5,
    "rope_parameters": YARN | {"mscale": 0.9, "mscale_all_dim": 0.7},
}
DBRX = {
    "model_type": "dbrx",
    "vocab_size": 128,
    "d_model": 64,
    "n_heads": 4,
    "n_layers": 2,
    "attn_config": {"kv_n_heads": 2, "clip_qkv": 2.0, "rope_theta": 500.0},
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
    "ffn_config": {"ffn_hidden_size": 48, "moe_num_experts": 4, "moe_top_k": 2},
}
QWEN3_EXPERTS = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": True}
CONFIGS = {
    "llama": like_llama("llama"),
    "gpt2": GPT2,
    "mistral": like_llama("mistral", sliding_window=9),
    "mixtral": like_llama("mixtral", num_local_experts=4, head_dim=16),
    "qwen2": like_llama("qwen2", use_sliding_window=True, sliding_window=9, max_window_layers=1),
    "qwen3": like_llama("qwen3", head_dim=32),
    "qwen3_moe": like_llama("qwen3_moe", head_dim=32, **QWEN3_EXPERTS),
    "gemma": like_llama("gemma", head_dim=32),
    "gemma2": like_llama("gemma2", **GEMMA2, attn_logit_softcapping=2.0),
    "gemma3_text": like_llama(
        "gemma3_text", **GEMMA2, sliding_window_pattern=2, rope_scaling={"rope_type": "linear", "factor": 8.0}
    ),
    "cohere": like_llama("cohere", use_qk_norm=True, logit_scale=0.5),
    "dbrx": DBRX,
    "gpt_bigcode": GPT2 | {"model_type": "gpt_bigcode"},
    "gpt_oss": like_llama(
        "gpt_oss",
        head_dim=16,
        num_local_experts=6,
        num_experts_per_tok=2,
        sliding_window=9,
        rope_parameters=YARN | {"truncate": False},
    ),
    "deepseek_v2": like_llama("deepseek_v2", **DEEPSEEK, topk_method="group_limited_greedy"),
    "deepseek_v3": like_llama("deepseek_v3", **DEEPSEEK),
}
"""The families that transformers has. Each turns on as many of its options as go together."""

GLM = {"head_dim": 32, "eos_token_id": 2}
GLM_EXPERTS = {key: value for key, value in DEEPSEEK.items() if "expert" in key or "group" in key}
GLM_EXPERTS |= {"moe_intermediate_size": 32, "routed_scaling_factor": 1.5, "first_k_dense_replace": 1}
GRANITE = {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "attention_multiplier": 0.2, "logits_scaling": 2.0}
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 9}
LONGROPE = {"type": "longrope", "short_factor": [1.0, 1.1, 1.3, 1.6, 2.0, 2.5], "long_factor": [4.0] * 6}
RELATIVES = {
    "cohere2": like_llama("cohere2", **WINDOWS, logit_scale=0.5),
    "ernie4_5": like_llama("ernie4_5", head_dim=32, use_bias=True),
    "ernie4_5_moe": like_llama("ernie4_5_moe", moe_num_experts=6, moe_k=2, moe_intermediate_size=32),
    "glm": like_llama("glm", **GLM),
    "glm4": like_llama("glm4", **GLM),
    "glm4_moe": like_llama("glm4_moe", **GLM, **GLM_EXPERTS, use_qk_norm=True, attention_bias=True),
    "glm4_moe_lite": like_llama("glm4_moe_lite", **DEEPSEEK),
    "glm_moe_dsa": like_llama("glm_moe_dsa", **DEEPSEEK, index_n_heads=32, index_head_dim=16, index_topk=8)
    | {"num_hidden_layers": 3, "index_topk_pattern": "FFS"},
    "gpt_neox": like_llama("gpt_neox", num_key_value_heads=4),
    "granite": like_llama("granite", **GRANITE, attention_bias=True, mlp_bias=True),
    "granitemoe": like_llama("granitemoe", **GRANITE, num_local_experts=4, tie_word_embeddings=True),
    "minicpm5_moe": like_llama("minicpm5_moe", **GLM, **GLM_EXPERTS, attention_bias=True),
    "minimax_m2": like_llama("minimax_m2", head_dim=32, rotary_dim=16, num_local_experts=6, num_experts_per_tok=2),
    "ministral3": like_llama(
        "ministral3",
        head_dim=16,
        rope_parameters=YARN | {"factor": 64.0, "original_max_position_embeddings": 16, "llama_4_scaling_beta": 0.3},
    ),
    "olmo2": like_llama("olmo2", attention_bias=True),
    "olmo3": like_llama("olmo3", **WINDOWS, rope_scaling=YARN | {"rope_theta": 5e5}),
    "phi3": like_llama(
        "phi3",
        sliding_window=9,
        partial_rotary_factor=0.75,
        original_max_position_embeddings=256,
        rope_scaling=LONGROPE,
    ),
    "smollm3": like_llama("smollm3", no_rope_layer_interval=2, use_sliding_window=True, sliding_window=9),
}
"""Families that only rearrange the layers of those above, so the tests of kernels and of the engine leave them out."""

GEMMA4 = {"num_hidden_layers": 4, "layer_types": WINDOWS["layer_types"] * 2, "sliding_window": 9, "head_dim": 16}
GEMMA4 |= {"global_head_dim": 32, "num_kv_shared_layers": 2, "final_logit_softcapping": 4.0}
PER_LAYER_INPUTS = {"vocab_size_per_layer_input": 128, "hidden_size_per_layer_input": 8}
VARIANTS = {
    "gemma4_text": like_llama(
        "gemma4_text",
        **GEMMA4 | PER_LAYER_INPUTS,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=32,
        use_double_wide_mlp=True,
    ),
    "gemma4_unified_text": like_llama(
        "gemma4_unified_text", **GEMMA4, attention_k_eq_v=True, num_global_key_value_heads=1, attention_bias=True
    ),
    "llama4_text": like_llama(
        "llama4_text",
        head_dim=16,
        no_rope_layer_interval=2,
        attention_chunk_size=8,
        floor_scale=8,
        num_local_experts=4,
        num_experts_per_tok=2,
        moe_layers=[1],
        intermediate_size_mlp=80,
    ),
}
"""Families with shared KV or chunked attention."""

GOLDEN_NAMES = sorted(folder.name for folder in GOLDEN.iterdir() if (folder / "config.json").exists())


class Golden(Tiny):
    """A family that transformers cannot load. Its publisher's code gave `expected`, the logits of `ids`.

    Other ids are judged by a single uncached pass on the `torch` backend, once that has reproduced `expected`.
    """

    def __init__(self, name):
        stored = load_file(GOLDEN / name / "expected.safetensors")
        self.folder, self.ids, self.expected = GOLDEN / name, stored["input_ids"][0].tolist(), stored["logits"][0]
        self.loaded = functools.cache(
            lambda dtype: modeling.from_pretrained(
                self.folder, device="cpu", dtype=dtype, prefix_cache=False, max_cache_tokens=256
            )
        )
        assert (self.logits(self.ids) - self.expected).abs().max() <= 1e-4

    def logits(self, ids, dtype=torch.float32, device="cpu"):
        return self.loaded(dtype)(torch.tensor([list(ids)])).logits[0].float()


def make(name, folder):
    return Golden(name) if name in GOLDEN_NAMES else save_tiny(folder, (CONFIGS | RELATIVES | VARIANTS)[name])


def without_choice(config):
    """Every token takes every expert.

    In 16 bits, a near tie sends the odd token to another expert, in transformers and here but not on the same tokens.
    That one token then outweighs the rounding error of all the rest, which is what the 16-bit bound is about.
    """
    if "ffn_config" in config:
        return config | {"ffn_config": config["ffn_config"] | {"moe_top_k": config["ffn_config"]["moe_num_experts"]}}
    counts = [config[key] for key in ("num_experts", "num_local_experts", "n_routed_experts") if key in config]
    groups = {"topk_group": config["n_group"]} if "n_group" in config else {}
    return config | {"num_experts_per_tok": counts[0], **groups} if counts else config


def make_without_choice(name, folder):
    if name in CONFIGS:
        return save_tiny(folder, without_choice(CONFIGS[name]))
    golden = Golden(name)
    config, weights = read(golden.folder)
    golden.folder = write(folder, without_choice(config), weights)
    golden.loaded.cache_clear()
    return golden


def read(folder):
    """The config and the weights of a checkpoint."""
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def write(folder, config, weights):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: value.contiguous().clone() for name, value in weights.items()}, folder / "model.safetensors")
    return folder
