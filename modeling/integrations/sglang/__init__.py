"""Runs our families on SGLang's scheduler, cache and attention: `sglang.Engine(..., model_config_parser="modeling")`.

SGLang calls `register` through an entry point. It changes nothing for a model that is loaded without that argument.
"""

from modeling.integrations.hosted import interface


def register() -> None:
    """SGLang logs what this raises, and goes on."""
    from modeling.integrations.sglang.config import Parser

    interface("sglang.srt.configs.model_config_parser_registry:register_model_config_parser")("modeling")(Parser)
