"""Runs our families on vLLM's scheduler and attention layers: `vllm.LLM(path, config_format="modeling")`.

vLLM calls `register` through an entry point. It changes nothing for a model that is loaded without that argument.
"""

import warnings

from modeling.errors import ModelingError
from modeling.integrations.hosted import ARCHITECTURE, ARCHITECTURES, interface


def register() -> None:
    try:
        models = interface("vllm:ModelRegistry")
        register_parser = interface("vllm.transformers_utils.config:register_config_parser")
        from modeling.integrations.vllm.config import Parser
    except ModelingError as error:  # vLLM's own models must still run.
        warnings.warn(f'config_format="modeling" is not available. {error}', stacklevel=1)
        return
    if ARCHITECTURE not in models.get_supported_archs():
        register_parser("modeling")(Parser)
        for name in ARCHITECTURES:
            models.register_model(name, f"{__name__}.model:{name}")
