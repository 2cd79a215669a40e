"""Our Gated DeltaNet kernels on SGLang's pool of recurrent states, which it calls Mamba's."""

from typing import Any

import numpy as np

from modeling.attention import LayerState
from modeling.integrations.hosted import interface

MambaAttnBackendBase: Any = interface("sglang.srt.layers.attention.hybrid_linear_attn_backend:MambaAttnBackendBase")


class RecurrentBackend(MambaAttnBackendBase):
    """Makes our backend's plan whenever SGLang prepares a step, which for a CUDA graph is before each replay."""

    def __init__(self, model_runner: Any) -> None:
        super().__init__(model_runner)
        self._planner = model_runner.model.backend.recurrent_planner()
        self.plan: Any = None

    def init_forward_metadata(self, forward_batch: Any) -> None:
        super().init_forward_metadata(forward_batch)
        self._plan(forward_batch)

    def init_forward_metadata_out_graph(self, forward_batch: Any, in_capture: bool = False) -> None:
        super().init_forward_metadata_out_graph(forward_batch, in_capture)
        self._plan(forward_batch)

    def _plan(self, step: Any) -> None:
        rows = self.forward_metadata.mamba_cache_indices.clamp(min=0)  # Padding has -1, and no request has slot 0.
        if step.forward_mode.is_decode_or_idle():
            q_lens = cached = np.ones(len(rows), np.int64)
        else:
            q_lens, cached = np.array(step.extend_seq_lens_cpu), np.array(step.extend_prefix_lens_cpu)
        self.plan = self._planner.plan(rows, q_lens, cached + q_lens)

    def layer_state(self, layer: int) -> LayerState:
        """SGLang only copies a state whole, so its values lie in our order of axes."""
        cache, (memory, history) = self.state_layer_cache(layer), self._planner.spec.state()
        parts = {memory: cache.temporal, history: cache.conv[0]}
        return LayerState(layer, {part.name: tensor.view(len(tensor), *part.shape) for part, tensor in parts.items()})
