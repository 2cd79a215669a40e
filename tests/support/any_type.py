"""A tiny checkpoint of any of transformers' types, made by shrinking the sizes of its default config."""

import copy
import dataclasses
import re

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig

from tests.support.tiny import Tiny, as_trained

LAYERS = 4
SIZES = {
    r"^(decoder_|unpadded_)?vocab_size": 260,
    r"^(num_(hidden_)?layers|n_layers?|(de|en)coder_layers|depth)$": LAYERS,
    r"(key_value|kv_n|num_key)_heads$": 2,
    r"^index_n_heads$": 32,
    r"^(mamba_n|mamba_num)_heads$": 8,
    r"(^|_)(n_heads?|(num|attention|value)_heads)$": 4,
    r"rope_head_dim$|^rotary_dim$|per_layer_input$|^laurel_rank$|_state(_size)?$|^state_size$|chunk_size$": 8,
    r"window(_size)?$|^index_topk$|^(num|num_local|n_routed|moe_num)_experts$": 8,
    r"head_dim$|^kv_channels$|(dim|d)_head$": 16,
    r"per_tok(en)?$|^moe_(k|topk)$|^top_k_experts$|^zero_expert_num$|^o_groups$": 2,
    r"(^|_)n_groups?$|^topk_group$|^first_k_dense_replace$": 1,
    r"(moe|shared|expert).*(intermediate|hidden)_size$|lora_rank$": 32,
    r"intermediate_size|ffn_(dim|hidden_size)$|^(d_?ff|dim_ff|[nd]_inner)$": 96,
    r"(hidden|embedding)_size$|^(d_model|n_embd|emb_dim|embed_dim|word_embed_proj_dim|lru_width)$": 64,
    r"^adapter_(in|out)(_dim|put_size)$": 64,
    r"^max_(position_embeddings|seq_len|target_positions)$|^(n_positions|context_length)$": 1024,
}
"""The first pattern that fits the name of a positive integer field gives its value."""
FIXED = {"is_decoder": True, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
BY_TYPE = {
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    **{name: _WINDOWS | {"num_kv_shared_layers": 2} for name in ("gemma3n_text", "gemma4_text")},
    "gemma4_unified_text": _WINDOWS,
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 2, 4]}}
    },
    "dory": {"initializer_range": 1.0},  # It divides its scales by this, which would blow up the noise added to them.
    "kolibri1_1": {"index_num_heads": 2},
    "falcon_h1": {"mamba_d_ssm": 128},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False},
    "zaya": {"num_experts_per_tok": 1},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"] * 2},
    "minimax_m3_vl_text": {"layer_types": ["full_attention", "minimax_m3_sparse"] * 2},
    "qwen4_exp_text": {
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 8,
        "indexer_compress_ratio": 4,
    },
    "granitemoeshared": {"shared_intermediate_size": 32},
    "longcat_flash": {"head_dim": 8, "num_layers": 2},
    **{name: {"layer_types": ["conv", "full_attention"] * 2} for name in ("lfm2", "lfm2_moe")},
}
"""Defaults that are None or that do not fit together once shrunk."""


def _size(key):
    return next((size for pattern, size in SIZES.items() if re.search(pattern, key)), None)


def _shrunk(default):
    changes, depth = {}, getattr(default, "num_hidden_layers", None)
    for key in (field.name for field in dataclasses.fields(default)):
        value = vars(default).get(key)
        if isinstance(value, PreTrainedConfig):
            changes[key] = _shrunk(value) | {"model_type": value.model_type}
        elif key in FIXED:
            changes[key] = FIXED[key]
        elif _size(key) and ((type(value) is int and value > 0) or key == "num_key_value_heads"):
            changes[key] = _size(key)
        elif isinstance(value, list | tuple) and len(value) == depth:
            kinds = [_size(key)] if _size(key) else list(dict.fromkeys(value))
            changes[key] = (kinds * LAYERS)[:LAYERS]
    if "kv_lora_rank" in changes:
        changes = {key: value for key, value in changes.items() if key not in ("head_dim", "qk_head_dim")} | {
            "num_key_value_heads": 4
        }
    return changes | copy.deepcopy(BY_TYPE.get(default.model_type, {}))


def tiny_config(model_type, **changes):
    kind = CONFIG_MAPPING[model_type]
    return kind(**_shrunk(kind()) | changes)


@torch.no_grad()
def save_any(folder, config, auto=AutoModelForCausalLM):
    """The oracle is what transformers loads from the folder."""
    torch.manual_seed(0)
    model = auto.from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32)
    for weight in model.parameters():
        weight.normal_(0, 0.15) if weight.dim() > 1 else weight.add_(torch.randn_like(weight), alpha=0.2)
    for name, stored in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar")):
            stored.add_(torch.randn_like(stored), alpha=0.2)
        if name.endswith("q_norm.weight") and config.model_type.startswith("gemma4"):
            stored.mul_(0.25)  # Its scores have no other scale. Without one, float32's own rounding nears the bound.
    if config.model_type == "youtu":  # transformers clears this row as it loads, whatever the checkpoint holds.
        model.get_input_embeddings().weight[config.pad_token_id] = 0
    model.save_pretrained(folder)
    oracle = type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return Tiny(folder, as_trained(oracle).eval())
