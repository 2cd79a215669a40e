"""A tiny config of any of transformers' types, made by shrinking the sizes of its default config."""

import copy
import dataclasses
import itertools
import re
from typing import Any

from transformers import CONFIG_MAPPING, PreTrainedConfig
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

LAYERS, VOCABULARY = 4, 260
SIZES = {
    r"^(decoder_|unpadded_)?vocab_size": VOCABULARY,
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
    r"^adapter_(in|out)(_dim|put_size)$|^(projection|mlp|share_expert|image_token_embed)_dim$": 64,
    r"^patch_size$|^pos_emb_(height|width)$|^resampler_n_latents$": 4,
    r"^image_size$|^num_(patches|position_embeddings)$": 16,
    r"^(base|latent)_channels$|^num_embeddings$|^codebook_size$": 32,
    r"^max_(position_embeddings|seq_len|target_positions)$|^(n_positions|context_length)$": 1024,
}
"""The first pattern that fits the name of a positive integer field gives its value."""
FIXED = {"is_decoder": True, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
_WINDOWS = {"layer_types": ["sliding_attention", "full_attention"] * 2}
_TOKEN = re.compile(r"(image|img|video|vision|audio|boi|eoi|user|frame).*_(token_(id|index)|patch_id)$|^im_\w+_id$")
"""Fields that name a special token. They get the last ids of the vocabulary."""
_CODES = {f"<|visual token {code:06}|>": 160 + code for code in range(32)}
_SAM = {"window_size": 2, "global_attn_indexes": [1], "output_channels": 32}
_PINPOINTS = {"image_grid_pinpoints": [[16, 32], [32, 16], [32, 32]]}


def _mrope(*sections: int, **more: Any) -> dict[str, Any]:
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections), **more}}


def _each(names: str, changes: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return dict.fromkeys(names.split(), changes)


_WITH_IMAGES = {
    **_each("cosmos3_edge_text qwen3_omni_moe_text qwen3_vl_text", _mrope(4, 2, 2) | {"head_dim": 16}),
    **_each("glm4v_text glm_ocr_text paddleocr_vl_text qwen2_5_omni_text qwen2_vl_text", _mrope(2, 3, 3)),
    "glm4v_moe_text": _mrope(2, 1, 1, partial_rotary_factor=0.5),
    "ernie4_5_vl_moe_text": _mrope(3, 3, 2) | {"moe_intermediate_size": [32, 16]},
    "hunyuan_vl_text": _mrope(2, 2, 2, 2) | {"head_dim": 16},
    "hy_v4_vl_text": _mrope(2, 1, 1),
    **_each(
        "cohere_compass_vision granite_docling_vision qwen3_omni_moe_vision_encoder qwen3_vl_vision",
        {"deepstack_visual_indexes": [0, 2]},
    ),
    **_each(
        "exaone4_5_vision qwen2_5_omni_vision_encoder qwen2_5_vl_vision",
        {"window_size": 16, "fullatt_block_indexes": [1]},
    ),
    **_each("got_ocr2_vision pp_chart2table_vision sam_vision_model", _SAM),
    **_each("llava_next llava_next_video llava_onevision", _PINPOINTS),
    **_each("chameleon emu3", {"vocabulary_map": {"<image>": 259, "IMGIMGAZ": 258, "<|extra_200|>": 257, **_CODES}}),
    **_each("molmo2_adapter molmo3_adapter", {"vision_feature_layer": [2, 1]}),
    "ovis2": {"visual_indicator_token_ids": [250, 251, 252, 253, 254]},
    "muse_spark": {"out_hidden_size": 256},
    "emu3_vqgan": {
        "embed_dim": 4,
        "latent_channels": 4,
        "base_channels": 32,
        "channel_multiplier": [1, 2],
        "attn_resolutions": [],
    },
    "aria": {"projector_patch_to_query_dict": {16: 4}, "max_value_projector_patch_to_query_dict": 4},
    "deepseek_ocr2_sam_vision_model": _SAM | {"downsample_channels": [32, 64]},
    "deepseek_ocr2_text": {"mlp_layer_types": ["dense", "sparse"] * 2, "num_experts_per_tok": 2},
    "granite4_vision": _PINPOINTS
    | {"downsample_rate": "1/2", "deepstack_layer_map": [[-1, 0], [-2, 1]], "spatial_target_layers": [2]},
    "internvl_vision": {"image_size": [16, 16], "patch_size": [4, 4]},
    "qianfan_ocr_vision": {"image_size": [16, 16], "patch_size": [4, 4]},
    "radio": {"video_temporal_patch_size": 2},
    **_each("qwen2_5_omni_thinker qwen3_omni_moe_thinker", {"vision_start_token_id": 250}),
    "apertus1p5": {"image_token_offset": 160, "audio_token_offset": 192},
    "step3p5": _WINDOWS | {"sliding_window": 8, "rope_parameters": None},
    "vipllava": {"vision_feature_layer": [-2, 1]},
    "gemma3": {"mm_tokens_per_image": 4},
    "wavtokenizer_encoder": {"codebook_dim": 64},
}
BY_TYPE: dict[str, dict[str, Any]] = {
    **_WITH_IMAGES,
    "glm5_next_text": {"index_kpool": 4},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128, "attention_head_dim": 32},
    **{name: {"head_dim": 16} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "ministral")},
    "dots1": {"n_routed_experts": 8, "n_shared_experts": 1, "num_experts_per_tok": 2},
    **{name: _WINDOWS | {"num_kv_shared_layers": 2} for name in ("gemma3n_text", "gemma4_text")},
    "gemma4_unified_text": _WINDOWS,
    "gemma4_assistant": {"text_config": {"num_kv_shared_layers": LAYERS}},
    "diffusion_gemma_text": _WINDOWS | {"num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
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
_NO_DEFAULT = {
    "gemma4_assistant": {
        "text_config": {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0}
    },
    **_each(
        "musicgen musicgen_melody",
        {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}, "decoder": {}},
    ),
    "vision-encoder-decoder": {"encoder": {"model_type": "vit"}, "decoder": {"model_type": "bert"}},
}
"""What a type's config needs before it has defaults."""


def _size(key: str) -> int | None:
    return next((size for pattern, size in SIZES.items() if re.search(pattern, key)), None)


def _shrunk(default: Any) -> dict[str, Any]:
    changes, depth = dict[str, Any](), getattr(default, "num_hidden_layers", None)
    special = itertools.count(VOCABULARY - 1, -1)
    for key in (field.name for field in dataclasses.fields(default)):
        value = vars(default).get(key)
        if isinstance(value, PreTrainedConfig):
            changes[key] = _shrunk(value) | {"model_type": value.model_type}
        elif key in FIXED:
            changes[key] = FIXED[key]
        elif _TOKEN.search(key) and type(value) is int:
            changes[key] = next(special)
        elif _size(key) and value is not None and not value:  # It may come from `_NO_DEFAULT`.
            changes[key] = value
        elif _size(key) and ((type(value) is int and value > 0) or key == "num_key_value_heads"):
            changes[key] = _size(key)
        elif isinstance(value, list | tuple) and len(value) == depth:
            kinds = [_size(key)] if _size(key) else list(dict.fromkeys(value))
            changes[key] = (kinds * LAYERS)[:LAYERS]
    if "kv_lora_rank" in changes:
        changes = {key: value for key, value in changes.items() if key not in ("head_dim", "qk_head_dim")} | {
            "num_key_value_heads": 4
        }
    for key, value in copy.deepcopy(BY_TYPE.get(default.model_type, {})).items():
        changes[key] = changes[key] | value if key in default.sub_configs else value
    return changes


def tiny_config(model_type: str, **changes: Any) -> Any:
    kind, needed = CONFIG_MAPPING[model_type], _NO_DEFAULT.get(model_type, {})
    return kind(**_shrunk(kind(**copy.deepcopy(needed))) | changes)


def as_saved(model_type: str) -> Any:
    """The tiny config as a checkpoint of the type has it: with images if it takes any, and else as a decoder."""
    with_images = MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES.get(model_type)
    config = tiny_config(model_type)
    config.architectures = [with_images or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    if model_type == "shieldgemma2":  # The image-text class is Gemma 3's, which cannot load this type's tensors.
        config.architectures = ["ShieldGemma2ForImageClassification"]
    if not with_images and not model_type.startswith("musicgen"):
        config.is_encoder_decoder = False
    return config
