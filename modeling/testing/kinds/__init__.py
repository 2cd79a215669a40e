"""The cases of the built-in kinds of layer."""

import math
from dataclasses import replace
from typing import Any

from modeling.attention import RotarySpec

TINY: dict[str, Any] = {
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
"""The keys that the tiny models share."""


def in_quarter_turns(rotary: RotarySpec) -> RotarySpec:
    """RoPE that only swaps channels and signs, so that keys which FP8 holds exactly stay so."""
    return replace(rotary, frequencies=tuple(math.pi / 2 * (i % 2) for i in range(rotary.width // 2)), mscale=1.0)
