"""An EAGLE-3 head's config, from the nested format of speculators or the flat one of EAGLE and SpecForge."""

from collections.abc import Mapping
from typing import Any

from modeling import checks
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.loading.drafters.head_config import check_layer_ids, integers, layer_config, set_target_sizes

_FLAGS = ("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output")


def is_eagle3(raw: Mapping[str, Any]) -> bool:
    named = "eagle3" in str(raw.get("architectures")).lower()
    return raw.get("speculators_model_type") == "eagle3" or "draft_vocab_size" in raw or named


def eagle3_config(raw: Mapping[str, Any], origin: str, target: CausalLM) -> Any:
    nested = "speculators_model_type" in raw
    layer = raw.get("transformer_layer_config") if nested else raw
    eagle = raw.get("eagle_config") or {}
    if not isinstance(layer, Mapping) or not isinstance(eagle, Mapping):
        raise ModelingError(f"{origin}: transformer_layer_config and eagle_config must be objects.")
    if eagle.get("use_aux_hidden_state") is False:
        raise ModelingError(f"{origin}: use_aux_hidden_state=false is not implemented.")
    config = _layer_config(layer, origin)
    given = {**eagle, **raw}
    defaults = {"norm_before_residual": nested, "fc_norm": given.get("use_aux_norm", False)}
    for name in _FLAGS:
        setattr(config, name, checks.flag(f"{origin}: {name}", given.get(name, defaults.get(name, False))))
    config.aux_layer_ids = _aux_layer_ids(raw, eagle, origin, target.config)
    set_target_sizes(config, raw, origin, target)
    return config


def _layer_config(layer: Mapping[str, Any], origin: str) -> Any:
    """SpecForge trains Llama layers with no window, and its configs keep whatever else they copied from the target."""
    is_llama = "LlamaForCausalLMEagle3" in str(layer.get("architectures"))
    if (family := "llama" if is_llama else layer.get("model_type", "llama")) not in ("llama", "qwen3"):
        raise ModelingError(f"{origin}: an EAGLE-3 head with {family} layers is not implemented.")
    values = {**layer, "model_type": family, "architectures": None}
    if values.get("use_sliding_window") is False:
        values["sliding_window"] = None
    config = layer_config(values, origin)
    config.sliding_window = getattr(config, "sliding_window", None)
    return config


def _aux_layer_ids(raw: Mapping[str, Any], eagle: Mapping[str, Any], origin: str, target: Any) -> list[int]:
    """The layers of the config `target` whose inputs the head reads. Their count stands for the last one's output."""
    key, layers = "eagle_aux_hidden_state_layer_ids", target.num_hidden_layers
    given = raw.get(key) or eagle.get(key) or [2, layers // 2, layers - 3]
    ids = integers(f"{origin}: {key}", given)
    if eagle.get(key) and not raw.get(key) and _names_outputs(ids, target):
        ids = [index + 1 for index in ids]
    return check_layer_ids(ids, layers, origin)


def _names_outputs(ids: list[int], target: Any) -> bool:
    """SpecForge's `eagle_config` names layers by their outputs, and NVIDIA's by their inputs. This is SGLang's rule."""
    if target.model_type in ("deepseek_v2", "deepseek_v3", "deepseek_v32"):
        return ids[0] == 1
    return max(ids) != target.num_hidden_layers
