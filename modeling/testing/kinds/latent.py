"""The cases of MLA."""

from dataclasses import replace

import torch
from torch import Tensor

from modeling.attention.specs.latent import LatentInputs, LatentSpec
from modeling.testing import definition
from modeling.testing.cases import Cases, Draw, rotary
from modeling.testing.kinds import TINY, in_quarter_turns

DEEPSEEK = TINY | {"first_k_dense_replace": 3, "q_lora_rank": 64, "kv_lora_rank": 512}
DEEPSEEK |= {"qk_nope_head_dim": 32, "qk_rope_head_dim": 64, "v_head_dim": 32, "num_attention_heads": 16}
DEEPSEEK |= {"num_key_value_heads": 16}


def latent_inputs(spec: LatentSpec, draw: Draw) -> LatentInputs:
    q, latent = draw.tokens(spec.heads, spec.head_dim), draw.tokens(spec.rank, contiguous=True)
    key = draw.tokens(spec.rotary.width)
    for stored in (latent, key):
        stored.copy_(definition.cached(stored, spec.cache_dtype))
    shape = (spec.heads, spec.nope_dim + spec.value_dim, spec.rank)
    return LatentInputs(q, latent, key, draw.weight(*shape, scale=spec.rank**-0.5))


def latent_attention(spec: LatentSpec, inputs: LatentInputs, positions: Tensor, visible: Tensor) -> Tensor:
    """`visible` is [queries, keys]."""
    expanded = torch.einsum("kr,hdr->khd", inputs.latent, inputs.kv_b_weight)
    q = inputs.q[positions]
    key = definition.cached(definition.rotated(inputs.rotary_key[:, None], spec.rotary), spec.cache_dtype)
    scores = torch.einsum("qhd,khd->hqk", q[..., : spec.nope_dim], expanded[..., : spec.nope_dim])
    scores += torch.einsum(
        "qhd,kd->hqk", definition.rotated(q[..., spec.nope_dim :], spec.rotary, positions), key[:, 0]
    )
    weights = definition.softmax(scores * spec.scale, visible)
    return torch.einsum("hqk,khd->qhd", weights, expanded[..., spec.nope_dim :])


class LatentCases(Cases[LatentSpec]):
    features = {
        "latent": LatentSpec(16, 512, 32, 32, rotary(64, adjacent=True), scale=0.1),
        "latent, odd sizes": LatentSpec(3, 32, 16, 24, rotary(8, mscale=1.2), scale=0.15),
    }
    models = {"DeepSeek-V3": DEEPSEEK | {"model_type": "deepseek_v3"}}

    def inputs(self, spec: LatentSpec, draw: Draw) -> LatentInputs:
        return latent_inputs(spec, draw)

    def define(self, spec: LatentSpec, inputs: LatentInputs, positions: Tensor) -> Tensor:
        return latent_attention(spec, inputs, positions, positions[:, None] >= torch.arange(len(inputs.q)))

    def tolerance_factor(self, spec: LatentSpec) -> float:
        return 1.0 if spec.heads * spec.value_dim > 256 else 2.0  # Few outputs average less.

    def with_precision(self, spec: LatentSpec, cache_dtype: torch.dtype | None, invariant: bool) -> LatentSpec:
        rope = in_quarter_turns(spec.rotary) if cache_dtype else spec.rotary
        return replace(spec, rotary=rope, cache_dtype=cache_dtype, invariant=invariant)
