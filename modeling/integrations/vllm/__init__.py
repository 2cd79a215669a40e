"""Runs our families on vLLM's scheduler and attention layer: `vllm.LLM(path, config_format="modeling")`.

vLLM calls `register` through an entry point. It changes nothing for a model that is loaded without that argument.
"""

ARCHITECTURE = "ModelingForCausalLM"


def register() -> None:
    from vllm import ModelRegistry
    from vllm.transformers_utils.config import register_config_parser

    from modeling.integrations.vllm.config import Parser

    if ARCHITECTURE not in ModelRegistry.get_supported_archs():
        register_config_parser("modeling")(Parser)
        ModelRegistry.register_model(ARCHITECTURE, f"{__name__}.model:{ARCHITECTURE}")
