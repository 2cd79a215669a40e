"""Runs our families on SGLang's scheduler, cache and attention: `sglang.Engine(..., model_config_parser="modeling")`.

SGLang calls `register` through an entry point. It changes nothing for a model that is loaded without that argument.
"""

from typing import Any

from modeling.integrations.hosted import ARCHITECTURES, HYBRID_ARCHITECTURE, interface

_HOOKS = "sglang.srt.plugins.hook_registry"


def _take_only_text(manager: Any, obj: Any, request: Any = None) -> None:
    """SGLang would drop a request's images without a word. Its server answers a ValueError with status 400."""
    if manager.model_config.hf_config.architectures in ([name] for name in ARCHITECTURES):
        embeddings = any(
            getattr(obj, name, None) is not None for name in ("input_embeds", "positional_embed_overrides")
        )
        if obj.contains_mm_input() or embeddings:
            raise ValueError("The modeling plug-in takes text and token ids, not images, audio, video or embeddings.")


def register() -> None:
    """SGLang logs what this raises, and goes on."""
    from modeling.integrations.sglang.config import HybridConfig, Parser

    interface("sglang.srt.configs.model_config_parser_registry:register_model_config_parser")("modeling")(Parser)
    hybrids = interface("sglang.srt.configs.linear_attn_model_registry")
    backend = f"{__name__}.recurrent.RecurrentBackend"
    hybrids.register_linear_attn_model(hybrids.LinearAttnModelSpec(HybridConfig, backend, [HYBRID_ARCHITECTURE]))
    target = "sglang.srt.managers.tokenizer_manager.TokenizerManager.generate_request"
    interface(f"{_HOOKS}:HookRegistry").register(target, _take_only_text, interface(f"{_HOOKS}:HookType").BEFORE)
