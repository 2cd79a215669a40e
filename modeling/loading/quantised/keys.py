"""The keys that producers write in a `quantization_config`.

A method's reader checks those that decide what the tensors mean. The rest say how the codes were chosen, which kernel
the producer would run, or which layers stay plain, which the tensors show too.
"""

from collections.abc import Mapping
from typing import Any


def _keys(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


_ANY = _keys(
    "quant_method method meta lm_head dequantize",
    "modules_to_not_convert modules_to_convert ignored_layers ignore packed_modules_mapping",
)
_FOUR_BITS = _ANY | _keys(
    "bits w_bit group_size q_group_size sym desc_act format checkpoint_format pack_dtype dynamic backend",
    # AutoGPTQ and GPTQModel
    "damp_percent damp_auto_increment static_groups true_sequential act_group_aware hyb_act mse",
    "model_name_or_path model_file_base_name is_marlin_format",
    # transformers and Optimum
    "tokenizer dataset batch_size pad_token_id model_seqlen max_input_length cache_block_outputs",
    "block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize",
    "use_cuda_fp16 use_exllama disable_exllama exllama_config do_fuse fuse_max_seq_len modules_to_fuse",
    # AutoRound
    "provider autoround_version data_type act_bits amp iters lr minmax_lr nsamples n_samples seqlen train_bs",
    "scale_dtype enable_minmax_tuning enable_norm_bias_tuning enable_quanted_input use_quant_input",
    "gradient_accumulate_steps low_gpu_mem_usage quant_block_list to_quant_block_names",
    "act_data_type act_dynamic act_group_size act_sym",  # These are idle, since act_bits must be 16 or 32.
)

GPTQ = _FOUR_BITS
AWQ = _FOUR_BITS | _keys("version zero_point")
MXFP4 = _ANY
FBGEMM = _ANY | _keys("activation_scale_ub")
FP8 = _ANY | _keys(
    "activation_scheme fmt scale_fmt weight_block_size weight_per_tensor act_per_tensor store_dtype kv_cache_scheme",
    "expert_dtype",
    # GPTQModel
    "bits group_size desc_act format checkpoint_format pack_dtype dynamic weight_scale_method weight_scale_semantics",
)
COMPRESSED_TENSORS = _ANY | _keys(
    "config_groups format quantization_status sparsity_config transform_config kv_cache_scheme",
    "version global_compression_ratio run_compressed use_optimized_inference",
)
MODELOPT_LAYER = _keys("quant_algo group_size has_zero_point pre_quant_scale")
MODELOPT = (
    _ANY
    | MODELOPT_LAYER
    | _keys("quantized_layers config_groups exclude_modules producer kv_cache_quant_algo kv_cache_scheme")
)
BITSANDBYTES = _ANY | _keys(
    "load_in_4bit _load_in_4bit load_in_8bit _load_in_8bit",
    "bnb_4bit_quant_type bnb_4bit_quant_storage bnb_4bit_use_double_quant bnb_4bit_compute_dtype",
    "llm_int8_skip_modules llm_int8_threshold llm_int8_has_fp16_weight llm_int8_enable_fp32_cpu_offload",
)
CONFIG_GROUP = _keys("targets weights input_activations format")
QUANTIZATION_ARGS = _keys(
    "num_bits type symmetric strategy group_size block_structure dynamic actorder",
    "scale_dtype zp_dtype observer observer_kwargs",
)


def refuse_unknown(settings: Mapping[str, Any], known: frozenset[str]) -> None:
    """Producers write every feature that is off as null or empty, so such a key says nothing."""
    for key, value in settings.items():
        if key not in known and value not in (None, {}, []):
            raise ValueError(f"the key {key!r} is not implemented, and its value {value!r:.80} may change the weights")
