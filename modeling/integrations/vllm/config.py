"""What vLLM learns about one of our models."""

from typing import Any

from transformers import PreTrainedConfig

from modeling.integrations.hosted import check_release, interface, refuse
from modeling.integrations.hosted_files import HostedFiles
from modeling.integrations.vllm.config_process import read_fields

TRIED = ("0.26", "0.31", "0.36")
MLA_SIZES = (512, 64)
"""The latent and the RoPE key that all of vLLM's MLA backends take. Other sizes are cached as keys and values."""

ConfigParserBase: Any = interface("vllm.transformers_utils.config_parser_base:ConfigParserBase")


class Parser(ConfigParserBase):
    def parse(
        self,
        model: Any,
        trust_remote_code: bool,
        revision: str | None = None,
        code_revision: Any = None,
        **options: Any,
    ) -> tuple[dict[str, Any], Any]:
        check_release("vllm", TRIED)
        refuse({"hf_overrides": options.get("hf_overrides")}, "vLLM")
        fields = read_fields(HostedFiles.find(model, revision, token=options.get("token")), trust_remote_code)
        if (fields.get("kv_lora_rank"), fields.get("qk_rope_head_dim")) == MLA_SIZES:
            fields["model_type"] = "deepseek_v3"  # vLLM keeps a latent cache only for the types that it lists.
        elif "v_head_dim" in fields:
            fields["head_dim"] = fields["v_head_dim"] = max(fields["head_dim"], fields["v_head_dim"])
        # Unless it finds a declaration here, even an empty one, vLLM follows the folder's hf_quant_config.json.
        return fields | ({"quantization_config": {}} if fields["own_loader"] else {}), PreTrainedConfig(**fields)
