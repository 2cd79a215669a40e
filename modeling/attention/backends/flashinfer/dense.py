"""Dense attention on FlashInfer. A Triton kernel applies RoPE and writes the KV cache."""

from typing import Any

import flashinfer
import torch
from torch import Tensor

from modeling.attention import AttentionInputs, AttentionSpec, Backend, Capture, ForwardBatch, LayerState, Plan
from modeling.attention.backends.flashinfer.wrappers import Wrappers, visible_pages
from modeling.attention.plan import copied, matched
from modeling.kernels.triton.attention.rotary import Rotary, apply_rope_and_store

HEAD_SIZES = (64, 128, 256)


class DensePlan(Plan):
    positions: Tensor = copied()
    slots: Tensor = copied()
    frequencies: Tensor | None = copied()
    wrapper: Any = matched()


class Dense(Backend[AttentionSpec]):
    def __init__(self) -> None:
        self._wrappers = Wrappers()
        self._dtype = torch.bfloat16

    def unsupported(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        gaps = {
            f"its heads have a size in {HEAD_SIZES}, not {spec.head_dim}": spec.head_dim not in HEAD_SIZES,
            "its keys and values have one size": spec.value_dim != spec.head_dim,
            "it has no sinks": spec.sinks,
            "it cannot be given ALiBi slopes": spec.alibi,
        }
        return [reason for reason, holds in gaps.items() if holds]

    def capture(self, spec: AttentionSpec) -> Capture:
        return Capture.DECODE

    def prepare(self, specs: object, device: torch.device, dtype: torch.dtype) -> None:
        self._dtype = dtype

    def plan(self, spec: AttentionSpec, batch: ForwardBatch, into: DensePlan | None = None) -> DensePlan:
        table, device = batch.table_for(spec.lifetime), batch.device
        pages = visible_pages(batch, table, spec.window)
        requests = len(pages.kv_lens) if batch.static else None

        def make(workspace: Tensor) -> Any:
            if not batch.decode:
                return flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")
            buffers = {}
            if requests:
                buffers = {
                    "paged_kv_indptr_buffer": table.pages.new_zeros(requests + 1),
                    "paged_kv_indices_buffer": self._wrappers.buffer(spec, len(table.pages), torch.int32, device),
                    "paged_kv_last_page_len_buffer": table.pages.new_zeros(requests),
                }
            return flashinfer.BatchDecodeWithPagedKVCacheWrapper(
                workspace, use_cuda_graph=batch.static, use_tensor_cores=True, backend="fa2", **buffers
            )

        # In a CUDA graph FlashInfer waits for a page list that comes from the host, but not for one on the device.
        lists = (pages.starts, pages.pages.to(device, non_blocking=True), pages.last_page_lens)
        shapes = (spec.heads, spec.kv_heads, spec.head_dim, table.page_size)
        window_left = spec.window - 1 if spec.window else -1
        scoring = {"window_left": window_left, "logits_soft_cap": spec.soft_cap, "sm_scale": spec.scale}
        with self._wrappers.planning((spec, batch.decode, requests), device, make) as wrapper:
            if batch.decode:
                wrapper.plan(*lists, *shapes, q_data_type=self._dtype, **scoring)
            else:
                wrapper.plan(pages.q_starts, *lists, *shapes, causal=True, q_data_type=self._dtype, **scoring)
        frequencies = self.constant(spec.rotary.frequencies, device) if spec.rotary else None
        return DensePlan(batch.positions, table.slots, frequencies, wrapper).place(device, into)

    def run(self, spec: AttentionSpec, inputs: AttentionInputs, state: LayerState, plan: DensePlan) -> Tensor:
        rotary = None
        if spec.rotary and plan.frequencies is not None:
            rotary = Rotary(plan.frequencies, spec.rotary.mscale, spec.rotary.adjacent, spec.rotary.offset)
        q = apply_rope_and_store(*inputs[:3], state["keys"], state["values"], plan.positions, plan.slots, rotary)
        return plan.wrapper.run(q, (state["keys"], state["values"]))
