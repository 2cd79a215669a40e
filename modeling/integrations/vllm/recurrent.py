"""Our Gated DeltaNet kernels on vLLM's cache of recurrent states, which it calls Mamba's."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from modeling.attention import Backend, LayerState
from modeling.attention.specs.gated_delta import GatedDeltaInputs, GatedDeltaSpec
from modeling.integrations.hosted import interface
from modeling.integrations.hosted_attention import RecurrentPlanner

_BACKENDS = "vllm.v1.attention.backends"
MambaBase: Any = interface("vllm.model_executor.layers.mamba.abstract:MambaBase")
AttentionMetadataBuilder: Any = interface("vllm.v1.attention.backend:AttentionMetadataBuilder")
GDNAttentionBackend: Any = interface(f"{_BACKENDS}.gdn_attn:GDNAttentionBackend")
get_forward_context = interface("vllm.forward_context:get_forward_context")


class PlanBuilder(AttentionMetadataBuilder):
    """Gives vLLM our backend's plan as the layers' metadata."""

    _cudagraph_support = interface("vllm.v1.attention.backend:AttentionCGSupport").UNIFORM_SINGLE_TOKEN_DECODE

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layer = vllm_config.compilation_config.static_forward_context[layer_names[0]]
        self._planner = RecurrentPlanner(layer.spec, layer.kernels)

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> Any:
        step = common_attn_metadata
        requests, kv_lens = step.num_reqs, step.seq_lens[: step.num_reqs]
        # A request's state is in the block of its last token. Without a prefix cache, one block spans the context.
        last = (kv_lens.long() - 1).clamp(min=0) // self.kv_cache_spec.block_size
        blocks = step.block_table_tensor[:requests].gather(1, last[:, None])[:, 0]
        # A CUDA graph's padding has no tokens there. Here it has one each, on block 0, which no request is given.
        q_lens = np.diff(step.query_start_loc_cpu[: requests + 1].numpy()).clip(min=1)
        return self._planner.plan(blocks * (kv_lens > 0), q_lens, step.seq_lens_cpu_upper_bound[:requests].numpy())


class RecurrentBackend(GDNAttentionBackend):
    @staticmethod
    def get_builder_cls() -> type:
        return PlanBuilder


class RecurrentLayer(nn.Module, MambaBase):
    """vLLM allocates the state, and copies it where its prefix cache needs a snapshot."""

    kv_cache: tuple[Tensor, ...]

    def __init__(self, spec: GatedDeltaSpec, kernels: Backend, vllm_config: Any, name: str) -> None:
        super().__init__()
        self.spec, self.kernels, self.layer_name, self._dtype = spec, kernels, name, vllm_config.model_config.dtype
        vllm_config.compilation_config.static_forward_context[name] = self

    @property
    def mamba_type(self) -> Any:
        return interface(f"{_BACKENDS}.registry:MambaAttentionBackendEnum").GDN_ATTN

    def get_attn_backend(self) -> type:
        return RecurrentBackend

    def get_state_shape(self) -> tuple[tuple[int, ...], ...]:
        return tuple(part.shape for part in self.spec.state())

    def get_state_dtype(self) -> tuple[torch.dtype, ...]:
        return tuple(part.dtype or self._dtype for part in self.spec.state())

    def forward(self, inputs: GatedDeltaInputs) -> Tensor:
        spec, plans = self.spec, get_forward_context().attn_metadata
        if plans is None:  # vLLM is measuring memory, and has no cache yet.
            return inputs.conv_input.new_zeros(len(inputs.conv_input), spec.value_heads, spec.value_dim)
        parts = {part.name: tensor for part, tensor in zip(spec.state(), self.kv_cache, strict=True)}
        return self.kernels.run(spec, inputs, LayerState(0, parts), plans[self.layer_name])
