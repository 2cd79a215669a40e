"""What Unsloth adds to an adapter's config: the order of the columns in the lora_B of stacked experts."""

import re
from collections.abc import Mapping
from typing import Any

from modeling.errors import ModelingError

LAYOUT_KEYS = ("lora_B_layout", "unsloth_fused_expert_lora")
_GROUPED_UNLESS_DECLARED = re.compile(
    r"(modeling|module)_(deepseek_v3|ernie4_5(_vl)?_moe|gemma4|glm4_moe(_lite)?|gpt_oss|lfm2_moe|mixtral"
    r"|qwen3(_5|_vl)?_moe|qwen3_next)$"
)
"""The families that Unsloth trained with grouped columns until 2026.9.6, when it began to declare the order."""


def groups_by_expert(config: Mapping[str, Any], parameter: str, origin: str) -> bool:
    """Whether lora_B of `parameter` is [out, experts * rank], and not peft's [out, rank * experts]."""
    try:
        mapping = config.get("auto_mapping") or {}
        for section in (config, mapping):
            by_parameter = section.get("unsloth_fused_expert_lora", {}).get("parameters", {})
            if layout := by_parameter.get(parameter, section).get("lora_B_layout"):
                return {"grouped_by_expert": True, "rank_major": False}[layout]
    except (AttributeError, KeyError, TypeError) as error:
        raise ModelingError(f"{origin}: the lora_B_layout of {parameter} is not implemented: {error}.") from error
    return bool(mapping.get("unsloth_fixed") and _GROUPED_UNLESS_DECLARED.search(str(mapping.get("parent_library"))))
