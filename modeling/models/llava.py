"""LLaVA: a vision tower's patches, projected, take the place of tokens in a Llama-like language model."""

from functools import cache
from typing import Any, cast

from modeling.layers import CausalLM, Rename
from modeling.layers.towers import Patches
from modeling.models import llama

WRAPPER_RULES = (Patches.not_text(), Rename(r"^(model\.)?language_model\.", ""))


class Model(llama.Model):
    vision_class = Patches
    weight_rules = (*WRAPPER_RULES, *llama.Model.weight_rules)

    @classmethod
    def around(cls, text: type[CausalLM] | None) -> type[CausalLM] | None:
        """LLaVA splices in images and has a plain LM head, so it wraps the families that do the same as Llama."""
        methods = ("embedding", "embed", "forward", "logits")
        like_llama = all(getattr(text, name, None) is getattr(llama.Model, name) for name in methods)
        return cls if text is llama.Model else _with_tower(cast(Any, text)) if like_llama else None


@cache
def _with_tower(text: Any) -> type[CausalLM]:
    return type("Model", (text,), {"vision_class": Patches, "weight_rules": (*WRAPPER_RULES, *text.weight_rules)})
