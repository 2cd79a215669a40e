"""vLLM's attention layers as the backend of one of our models."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modeling.attention import AttentionSpec, LayerState, StatefulLayer, stored_specs
from modeling.attention.backends.reference.dense import rotated
from modeling.attention.specs.latent import LatentSpec
from modeling.errors import ModelingError
from modeling.integrations.hosted import interface, require_features
from modeling.integrations.hosted_model import HostAttention, rotated_latent

_ALL = ("window", "soft_cap", "sinks", "alibi")
SERVED = {
    **dict.fromkeys(("FLASH_ATTN", "TRITON_ATTN", "CPU_ATTN", "ROCM_ATTN", "ROCM_AITER_UNIFIED_ATTN"), _ALL),
    "FLASHINFER": ("window", "soft_cap", "sinks"),
    "ROCM_AITER_FA": ("window",),
    "FLEX_ATTENTION": ("window",),
}
"""What each backend passes on to its kernels. FlashInfer's takes ALiBi slopes and never reads them."""
_LAYERS = "vllm.model_executor.layers"


def _dense(spec: AttentionSpec, layer: Any, cache_config: Any, prefix: str) -> nn.Module:
    if spec.sinks and layer.sinks is None:
        raise ModelingError("vLLM needs attention sinks at load, but transformers' code gives them with each call.")
    options = {
        "alibi_slopes": list(spec.alibi) if spec.alibi else None,
        "logits_soft_cap": spec.soft_cap,
        "per_layer_sliding_window": spec.window,
        "cache_config": cache_config,
        "prefix": prefix,
    }
    shape = (spec.heads, max(spec.head_dim, spec.value_dim), spec.scale, spec.kv_heads)
    sinks = {"sinks": layer.sinks} if spec.sinks else {}
    attention = interface(f"{_LAYERS}.attention:Attention", *options)(*shape, **options, **sinks)
    require_features([spec], SERVED, "vLLM", attention.get_attn_backend().get_name())
    return attention


def _latent(spec: LatentSpec, block: Any, cache_config: Any, prefix: str) -> nn.Module:
    """vLLM absorbs or expands by itself, with a linear layer of its own that shares our weight."""
    if not hasattr(block, "kv_b_proj"):
        raise ModelingError("vLLM's MLA needs the expansion in a linear layer `kv_b_proj`. Set VLLM_MLA_DISABLE=1.")
    weight = block.kv_b_proj.weight
    kv_b_weight = interface(f"{_LAYERS}.linear:ReplicatedLinear")(spec.rank, len(weight), bias=False)
    kv_b_weight.weight = weight
    options = {
        "num_heads": spec.heads,
        "scale": spec.scale,
        "qk_nope_head_dim": spec.nope_dim,
        "qk_rope_head_dim": spec.rotary.width,
        "v_head_dim": spec.value_dim,
        "q_lora_rank": None,
        "kv_lora_rank": spec.rank,
        "kv_b_proj": kv_b_weight,
        "cache_config": cache_config,
        "prefix": prefix,
    }
    return interface(f"{_LAYERS}.attention:MLAAttention", *options)(**options)


class VllmAttention(HostAttention):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.ModuleList()

    def add_layers(self, model: nn.Module, cache_config: Any, prefix: str) -> None:
        owners = {layer: block for block in model.modules() for layer in block.children()}
        layers = (layer for layer in model.modules() if isinstance(layer, StatefulLayer))
        for index, (layer, spec) in enumerate(zip(layers, stored_specs(model), strict=True)):
            if isinstance(spec, AttentionSpec):
                self.layers.append(_dense(spec, layer, cache_config, f"{prefix}attention.{index}"))
            elif isinstance(spec, LatentSpec):
                self.layers.append(_latent(spec, owners[layer], cache_config, f"{prefix}attention.{index}"))

    def run(self, spec: AttentionSpec | LatentSpec, inputs: Any, state: LayerState, plan: Any) -> Tensor:
        layer, shape = self.layers[state.layer], (len(inputs.q), spec.heads)
        if isinstance(spec, LatentSpec):
            *q, key = rotated_latent(spec, inputs, plan)
            out = layer(torch.cat(q, -1), inputs.latent, key, output_shape=(shape[0], spec.heads * spec.value_dim))
            return out.view(*shape, -1)
        size = max(spec.head_dim, spec.value_dim)  # Keys and values have one size there.
        padded = (
            x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1])) for x in (*rotated(inputs, plan), inputs.v)
        )
        return layer(*padded).view(*shape, size)[..., : spec.value_dim]
