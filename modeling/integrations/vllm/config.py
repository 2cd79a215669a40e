"""What vLLM learns about one of our models."""

from importlib.metadata import version
from typing import Any

from transformers import PreTrainedConfig
from vllm.transformers_utils.config_parser_base import ConfigParserBase

from modeling.errors import ModelingError
from modeling.integrations.hosted import plain_config
from modeling.integrations.vllm import ARCHITECTURE
from modeling.loading.config import declared_dtype, parse_config
from modeling.loading.source import Source
from modeling.loading.weights import build_empty

VERSIONS = ("0.31.",)
"""vLLM's model interface changes from one release to the next. These have been run."""


class Parser(ConfigParserBase):
    def parse(
        self,
        model: Any,
        trust_remote_code: bool,
        revision: str | None = None,
        code_revision: Any = None,
        **options: Any,
    ) -> tuple[dict[str, Any], Any]:
        if not version("vllm").startswith(VERSIONS):
            raise ModelingError(f"The plug-in serves vLLM {' and '.join(VERSIONS)}x, not {version('vllm')}.")
        if options.get("hf_overrides"):
            raise ModelingError('hf_overrides do not reach a model under config_format="modeling". Edit its config.')
        source = Source(model, revision)
        raw = source.json("config.json")
        if raw.get("quantization_config"):
            raise ModelingError(f"{source} is quantised, which the vLLM plug-in does not serve.")
        fields = plain_config(build_empty(*parse_config(raw, str(source)), str(source)), "vLLM")
        fields |= {"architectures": [ARCHITECTURE], "dtype": declared_dtype(raw), "family_config": raw}
        return fields, PreTrainedConfig(**fields)
