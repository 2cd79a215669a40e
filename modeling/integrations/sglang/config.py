"""What SGLang learns about one of our models."""

from typing import Any

import torch
from transformers import PreTrainedConfig

from modeling.attention.specs.gated_delta import GatedDeltaSpec
from modeling.errors import ModelingError
from modeling.integrations.hosted import check_release, interface, read_config, refuse
from modeling.integrations.hosted_files import HostedFiles

TRIED = ("1.0",)

ModelConfigParserBase: Any = interface("sglang.srt.configs.model_config_parser_registry:ModelConfigParserBase")


def _window_fields(windows: list[int | None]) -> dict[str, Any]:
    """The config fields with which SGLang gives sliding-window layers a smaller KV pool."""
    if not (sizes := sorted(set(filter(None, windows)))):
        return {}
    if len(sizes) > 1 or sizes == [1]:
        raise ModelingError(f"SGLang has one sliding window a model, of two tokens or more, but this one has {sizes}.")
    kinds = ["sliding_attention" if window else "full_attention" for window in windows]
    return {"sliding_window": sizes[0], "layer_types": kinds}


class HybridConfig(PreTrainedConfig):
    """With what SGLang asks of a model that has recurrent layers."""

    def _layers(self, kind: str) -> list[int]:
        return [index for index, layer_type in enumerate(self.layer_types) if layer_type == kind]

    @property
    def full_attention_layer_ids(self) -> list[int]:
        return self._layers("full_attention")

    @property
    def mamba2_cache_params(self) -> Any:
        spec, states = GatedDeltaSpec(**self.recurrent_spec), interface("sglang.srt.configs.mamba_utils")
        shape = states.Mamba2StateShape.create(
            tp_world_size=interface("sglang.srt.runtime_context:get_parallel")().attn_tp_size,
            intermediate_size=spec.value_heads * spec.value_dim,
            n_groups=spec.key_heads,
            num_heads=spec.value_heads,
            head_dim=spec.value_dim,
            state_size=spec.key_dim,
            conv_kernel=spec.conv_kernel,
        )
        dtype = states.Mamba2StateDType(conv=torch.float32, temporal=torch.float32)
        return states.Mamba2CacheParams(shape=shape, layers=self._layers("linear_attention"), dtype=dtype)


class Parser(ModelConfigParserBase):
    def parse(self, model: Any, trust_remote_code: bool, revision: str | None = None, **options: Any) -> Any:
        check_release("sglang", TRIED)
        refuse({"decrypted_config_file": options.get("_configuration_file")}, "SGLang")
        files = HostedFiles.find(model, revision)
        if files.adapter is None and "hf_quant_config.json" in files.base.weights:
            raise ModelingError(f"{model} has ModelOpt's hf_quant_config.json, which SGLang takes for its own layers.")
        fields, specs = read_config("SGLang", files, trust_remote_code)
        fields |= _window_fields([spec.traits.window for spec in specs])
        interface("sglang.srt.models.registry:ModelRegistry").register(
            f"{__package__}.models", overwrite=True, strict=True
        )
        config_class = HybridConfig if "recurrent_spec" in fields else PreTrainedConfig
        return config_class(**fields, use_mla="kv_lora_rank" in fields)
