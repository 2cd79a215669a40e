"""What SGLang learns about one of our models."""

from typing import Any

from transformers import PreTrainedConfig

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


class Parser(ModelConfigParserBase):
    def parse(self, model: Any, trust_remote_code: bool, revision: str | None = None, **options: Any) -> Any:
        check_release("sglang", TRIED)
        refuse({"decrypted_config_file": options.get("_configuration_file")}, "SGLang")
        fields, specs = read_config("SGLang", HostedFiles.find(model, revision), trust_remote_code)
        refuse({"cache of recurrent states": "layer_types" in fields}, "SGLang")
        fields |= _window_fields([spec.traits.window for spec in specs])
        interface("sglang.srt.models.registry:ModelRegistry").register(
            f"{__package__}.models", overwrite=True, strict=True
        )
        return PreTrainedConfig(**fields, use_mla="kv_lora_rank" in fields)
