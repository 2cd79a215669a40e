"""SGLang's attention layers as the backend of one of our models."""

from typing import Any

import torch
from torch import Tensor, nn

from modeling.attention import LayerState, stored_specs
from modeling.attention.specs.gated_delta import GatedDeltaSpec
from modeling.attention.specs.latent import LatentInputs, LatentSpec
from modeling.integrations.hosted import interface, require_features
from modeling.integrations.hosted_attention import HostAttention, rotated_dense, rotated_latent

SERVED = {
    "torch_native": ("window", "latent"),
    "triton": ("window", "soft_cap", "sinks", "latent"),
    "fa3": ("window", "soft_cap", "sinks", "latent"),
    "flashinfer": ("window", "soft_cap"),
    "trtllm_mha": ("window",),
    **dict.fromkeys(("aiter", "intel_amx", "intel_xpu"), ("window", "soft_cap", "sinks")),
}
"""What each backend passes on to its kernels. "latent" is the absorbed form, in prefill too. None has ALiBi."""
ROPE_APART = ("fa3",)
"""The backends that take the RoPE channels of MLA as arguments of their own."""


def _layer(index: int, spec: Any) -> nn.Module:
    options: dict[str, float]
    if isinstance(spec, GatedDeltaSpec):
        return nn.Module()
    if isinstance(spec, LatentSpec):
        shape, options = (spec.heads, spec.rank + spec.rotary.width, spec.scale, 1), {"v_head_dim": spec.rank}
    else:
        shape = (spec.heads, spec.head_dim, spec.scale, spec.kv_heads)
        options = {"logit_cap": spec.soft_cap or 0.0, "sliding_window_size": (spec.window or 0) - 1}
    return interface("sglang.srt.layers.radix_attention:RadixAttention", "layer_id", *options)(*shape, index, **options)


class SglangAttention(HostAttention):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList()
        self.step: Any = None
        """SGLang's batch of the forward pass that is running."""
        self._prefill, self._decode = interface("sglang.srt.runtime_context:attention_backends")()
        self._host_backend = interface("sglang.srt.model_executor.forward_context:get_attn_backend")

    def add_layers(self, model: nn.Module) -> None:
        for backend in (self._prefill, self._decode):
            require_features(stored_specs(model), SERVED, "SGLang", backend)
        self.layers.extend(_layer(index, spec) for index, spec in enumerate(stored_specs(model)))

    def run(self, spec: Any, inputs: Any, state: LayerState, plan: Any) -> Tensor:
        if isinstance(spec, GatedDeltaSpec):
            states = self._host_backend().linear_attn_backend
            return self.recurrent.run(spec, inputs, states.layer_state(state.layer), states.plan)
        layer = self.layers[state.layer]
        if isinstance(spec, LatentSpec):
            return self._absorbed(layer, spec, inputs, plan)
        q, k, v = (x.flatten(1).contiguous() for x in rotated_dense(inputs, plan))
        out = layer(q, k, v, self.step, **({"sinks": inputs.sinks} if spec.sinks else {}))
        return out.view(len(q), spec.heads, spec.value_dim)

    def _absorbed(self, layer: nn.Module, spec: LatentSpec, inputs: LatentInputs, plan: Any) -> Tensor:
        """MQA over the latents, with the expansion folded into the queries and the output."""
        (q, key), latent = rotated_latent(spec, inputs, plan), inputs.latent[:, None]
        q_nope, q_rope = q.split([spec.nope_dim, spec.rotary.width], -1)
        to_keys, to_values = inputs.kv_b_weight.split([spec.nope_dim, spec.value_dim], 1)
        q = torch.einsum("thn,hnr->thr", q_nope, to_keys)
        if (self._decode if self.step.forward_mode.is_decode() else self._prefill) in ROPE_APART:
            attn_output = layer(q.contiguous(), latent, latent, self.step, q_rope=q_rope, k_rope=key)
        else:
            attn_output = layer(torch.cat([q, q_rope], -1), torch.cat([latent, key], -1), latent, self.step)
        return torch.einsum("thr,hvr->thv", attn_output.view(q.shape), to_values)
