"""A checkpoint's own model code is never run, so the checkpoint loads only if our model is known to equal that code."""

import re
from collections.abc import Mapping
from typing import Any

from modeling.errors import ModelingError
from modeling.layers import CausalLM

PUBLISHED_WITH_CODE = {
    *("baichuan", "chatglm", "dbrx", "deepseek", "deepseekv2", "deepseekv3", "deepseekv32", "deepseekv4", "ernie45"),
    *("ernie45moe", "exaone", "grok1", "internlm2", "kimilinear", "lfm2", "nemotronh", "phi3", "cohere"),
}
"""The native families whose publishers ship code, by the stem of their classes' names."""
_AUTO_CLASSES = (
    "AutoModelForCausalLM",
    "AutoModelForImageTextToText",
    "AutoModelForSequenceClassification",
    "AutoModel",
)


def _stem(name: object) -> str:
    bare = re.sub(r"(Model)?For[A-Z]\w+$|Model$", "", str(name).rpartition(".")[2])
    return re.sub(r"[\W_]", "", bare).lower()


def refuse_unknown_code(raw: Mapping[str, Any], model: CausalLM, origin: str) -> None:
    """A family from a plug-in is left to its author."""
    auto_map = raw.get("auto_map")
    named = [auto_map[key] for key in _AUTO_CLASSES if auto_map.get(key)] if isinstance(auto_map, Mapping) else []
    if not named or not type(model).__module__.startswith("modeling."):
        return
    family = _stem(model.config.model_type)
    if model.implementation == "native":
        known = {family} & PUBLISHED_WITH_CODE
    else:  # transformers took these types over from their publishers, with the classes' names.
        known = {family, _stem(type(model.config).__name__.removesuffix("Config"))}
    if unknown := [name for name in named if _stem(name) not in known]:
        raise ModelingError(
            f"{origin} names model code of its own, {unknown[0]!r:.120}, which is never run here. It may not "
            f"compute what {model.config.model_type} does. To run it as that family all the same, pass "
            "trust_remote_code=False (--no-trust-remote-code)."
        )
