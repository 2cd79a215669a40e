"""vLLM's attention layers as the backend of one of our models."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch, LayerState, Spec, StatefulLayer, stored_specs
from modeling.attention.specs.gated_delta import GatedDeltaSpec
from modeling.attention.specs.latent import LatentSpec
from modeling.errors import ModelingError
from modeling.integrations.hosted import interface, is_tried, require_features
from modeling.integrations.hosted_attention import FusedRope, HostAttention, rotated_dense, rotated_latent
from modeling.integrations.vllm.config import TRIED

_ALL = ("window", "soft_cap", "sinks", "alibi")
SERVED = {
    **dict.fromkeys(("FLASH_ATTN", "TRITON_ATTN", "CPU_ATTN", "ROCM_ATTN", "ROCM_AITER_UNIFIED_ATTN"), _ALL),
    "FLASHINFER": ("window", "soft_cap", "sinks"),
    "ROCM_AITER_FA": ("window",),
    "FLEX_ATTENTION": ("window",),
}
"""What each backend passes on to its kernels. FlashInfer's takes ALiBi slopes and never reads them."""
_LAYERS = "vllm.model_executor.layers"


def _dense(spec: AttentionSpec, layer: Any, cache_config: Any, prefix: str) -> Any:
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


class FlashPlan(NamedTuple):
    """The plan of a step in which our kernels use the KV cache of FlashAttention."""

    rope: FusedRope
    context: Any
    """vLLM's forward context."""
    decode: Any
    """A `DecodePlan`, or None if FlashAttention attends."""


class VllmAttention(HostAttention):
    def __init__(self, vllm_config: Any) -> None:
        super().__init__()
        self.layers, self._config = nn.ModuleList(), vllm_config
        self._context = interface("vllm.forward_context:get_forward_context")
        self._flash_layers: dict[Spec, str] = {}
        """For each spec whose KV cache our kernels know, the name of one of its layers."""

    def add_layers(self, model: nn.Module, prefix: str) -> None:
        owners = {layer: block for block in model.modules() for layer in block.children()}
        layers = (layer for layer in model.modules() if isinstance(layer, StatefulLayer))
        for index, (layer, spec) in enumerate(zip(layers, stored_specs(model), strict=True)):
            name = f"{prefix}attention.{index}"
            if isinstance(spec, AttentionSpec):
                self.layers.append(attention := _dense(spec, layer, self._config.cache_config, name))
                if self._knows_cache(spec, attention):
                    self._flash_layers[spec] = name
            elif isinstance(spec, LatentSpec):
                self.layers.append(_latent(spec, owners[layer], self._config.cache_config, name))
            elif isinstance(spec, GatedDeltaSpec):
                from modeling.integrations.vllm.recurrent import RecurrentLayer

                self.layers.append(RecurrentLayer(spec, self.recurrent, self._config, name))

    def _knows_cache(self, spec: AttentionSpec, layer: Any) -> bool:
        """A backend that the user has named does all the work, as does one whose layers a KV connector follows."""
        config, flash = self._config, layer.get_attn_backend().get_name() == "FLASH_ATTN"
        plain = config.attention_config.backend is None and config.cache_config.cache_dtype == "auto"
        plain &= config.kv_transfer_config is None and not config.parallel_config.use_ubatching
        fits = spec.rotary is not None and spec.head_dim == spec.value_dim
        return self.triton and flash and plain and fits and is_tried("vllm", TRIED)

    def plan(self, spec: Any, batch: ForwardBatch, into: None = None) -> Any:
        rope, context, tokens = super().plan(spec, batch), self._context(), len(batch.positions)
        if spec not in self._flash_layers or not (context.attn_metadata and context.slot_mapping):
            return rope
        metadata, slots = (
            by_layer[self._flash_layers[spec]] for by_layer in (context.attn_metadata, context.slot_mapping)
        )
        if len(slots) != tokens:
            return rope
        from modeling.integrations.vllm import flash_cache

        # A graph for mixed steps is captured on a decode step, and one for drafts may be.
        graphs, dtype = self._config.compilation_config.cudagraph_mode, self._config.model_config.dtype
        mixed = context.cudagraph_runtime_mode.name == "PIECEWISE" or graphs.mixed_mode().name == "FULL"
        decode = None if mixed or self._config.speculative_config else flash_cache.plan(spec, metadata, tokens, dtype)
        return FlashPlan(rope, context, decode)

    def run(self, spec: Any, inputs: Any, state: LayerState, plan: Any) -> Tensor:
        layer: Any = self.layers[state.layer]
        if isinstance(spec, GatedDeltaSpec):
            return layer(inputs)
        if isinstance(plan, FlashPlan):
            from modeling.integrations.vllm import flash_cache

            return flash_cache.attend(spec, inputs, layer, plan.context, plan.rope, plan.decode)
        shape = (len(inputs.q), spec.heads)
        if isinstance(spec, LatentSpec):
            q, key = rotated_latent(spec, inputs, plan)
            return layer(q, inputs.latent, key, output_shape=(shape[0], spec.heads * spec.value_dim)).view(*shape, -1)
        size = max(spec.head_dim, spec.value_dim)  # Keys and values have one size there.
        padded = (x if x.shape[-1] == size else F.pad(x, (0, size - x.shape[-1])) for x in rotated_dense(inputs, plan))
        return layer(*padded).view(*shape, size)[..., : spec.value_dim]
