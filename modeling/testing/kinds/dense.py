"""The cases of MHA, GQA and MQA."""

from dataclasses import replace

import torch
from torch import Tensor

from modeling.attention import AttentionInputs, AttentionSpec, RotarySpec
from modeling.testing import definition
from modeling.testing.cases import Cases, Draw, rotary
from modeling.testing.kinds import TINY, in_quarter_turns

_PLAIN = AttentionSpec(4, 2, 64)
_ROTATED = replace(_PLAIN, rotary=rotary(64))
_UNEVEN = tuple(frequency / (1 if i < 12 else 8) for i, frequency in enumerate(rotary(64).frequencies))
_SCALED = RotarySpec(_UNEVEN, mscale=1.1, max_length=4096, long_frequencies=tuple(f / 4 for f in _UNEVEN))
"""No base gives these frequencies. The long ones must stay unused."""
_SLOPES = (0.5, 0.2, 0.1, 0.01)
_WINDOWS = {"head_dim": 64, "sliding_window": 9, "query_pre_attn_scalar": 40}
_WINDOWS_THEN_FULL = {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]}


class DenseCases(Cases[AttentionSpec]):
    features = {
        "rotary": _ROTATED,
        "another RoPE base": replace(_PLAIN, rotary=rotary(64, base=1e4)),
        "scaled RoPE": replace(_PLAIN, rotary=_SCALED),
        "one KV head a head": AttentionSpec(2, 2, 64),
        "grouped heads, rotary": AttentionSpec(8, 2, 128, rotary=rotary(128)),
        "groups of three heads": AttentionSpec(6, 2, 64),
        "one KV head, own scale": AttentionSpec(7, 1, 64, scale=0.3),
        "64 heads": AttentionSpec(64, 8, 64),
        "heads of 256": AttentionSpec(2, 1, 256),
        "odd head sizes": AttentionSpec(3, 1, 24, value_dim=40),
        "partial rotary": replace(_PLAIN, rotary=rotary(32)),
        "adjacent rotary": replace(_PLAIN, rotary=rotary(64, adjacent=True)),
        "partial, adjacent rotary": replace(_PLAIN, rotary=rotary(24, adjacent=True, offset=8, mscale=1.2)),
        "large scores": replace(_PLAIN, scale=4.0),
        "window of 17": replace(_ROTATED, window=17),
        "window of 1": replace(_PLAIN, window=1),
        "window of 4096": replace(_ROTATED, window=4096),
        "soft cap": replace(_PLAIN, soft_cap=2.0),
        "sinks": replace(_PLAIN, sinks=True),
        "ALiBi": replace(_PLAIN, alibi=_SLOPES),
        "soft cap in a window": replace(_ROTATED, window=32, soft_cap=3.0),
        "sinks in a window": replace(_ROTATED, window=32, sinks=True),
        "all of them": replace(_ROTATED, window=33, soft_cap=2.0, sinks=True, alibi=_SLOPES[::-1]),
    }
    long_context = 8400
    also_long = {"window of 4096": 8400, "soft cap": 2200, "sinks": 2200, "ALiBi": 2200}
    models = {
        "Llama": TINY | {"model_type": "llama", "head_dim": 64},
        "Gemma 3": TINY | {"model_type": "gemma3_text"} | _WINDOWS | _WINDOWS_THEN_FULL,
    }

    def inputs(self, spec: AttentionSpec, draw: Draw) -> AttentionInputs:
        q, k = draw.tokens(spec.heads, spec.head_dim), draw.tokens(spec.kv_heads, spec.head_dim)
        v = draw.tokens(spec.kv_heads, spec.value_dim)
        if spec.cache_dtype:
            k.copy_(definition.cached(k, spec.cache_dtype))
            v.copy_(definition.cached(v, spec.cache_dtype))
            v[-30:-20, 0, 0] = 512  # Past e4m3's largest value, to which it must saturate.
        return AttentionInputs(q, k, v, draw.weight(spec.heads, scale=2) if spec.sinks else None)

    def define(self, spec: AttentionSpec, inputs: AttentionInputs, positions: Tensor) -> Tensor:
        return definition.attention(spec, inputs.q, inputs.k, inputs.v, inputs.sinks, positions)

    def tolerance_factor(self, spec: AttentionSpec) -> float:
        return 50.0 if spec.scale > 1 else 1.0  # Scores near 100 overflow `exp`, and carry that much more rounding.

    def with_precision(self, spec: AttentionSpec, cache_dtype: torch.dtype | None, invariant: bool) -> AttentionSpec:
        rope = in_quarter_turns(spec.rotary) if spec.rotary and cache_dtype else spec.rotary
        return replace(spec, rotary=rope, cache_dtype=cache_dtype, invariant=invariant)
