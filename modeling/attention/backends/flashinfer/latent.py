"""MLA with FlashInfer's kernel for the absorbed form. Everything else comes from the Triton backend."""

from typing import Any

import flashinfer
import torch
from torch import Tensor

from modeling.attention import Capture, ForwardBatch, Plan, matched
from modeling.attention.backends.flashinfer.wrappers import Wrappers, visible_pages
from modeling.attention.backends.triton import latent
from modeling.attention.specs.latent import LatentSpec

SIZES = (512, 64)


class Absorbed(Plan):
    wrapper: Any = matched()


class Latent(latent.Latent):
    def __init__(self) -> None:
        super().__init__()
        self._wrappers = Wrappers()

    def unsupported(self, spec: LatentSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        if (sizes := (spec.rank, spec.rotary.width)) != SIZES:
            return [f"its latent and rotary key have the sizes {SIZES}, not {sizes}"]
        return super().unsupported(spec, device, dtype)

    def capture(self, spec: LatentSpec) -> Capture:
        return Capture.DECODE

    def follows_positions(self, spec: LatentSpec) -> bool:
        return False

    def plan_absorbed(self, spec: LatentSpec, batch: ForwardBatch) -> Any:
        table, device, pages = batch.table, batch.device, visible_pages(batch, batch.table, None)
        requests = len(pages.kv_lens) if batch.static else None

        def make(workspace: Tensor) -> Any:
            buffers = {}
            if requests:
                buffers = {
                    "qo_indptr": table.pages.new_zeros(requests + 1),
                    "kv_indptr": table.pages.new_zeros(requests + 1),
                    "kv_indices": self._wrappers.buffer(spec, len(table.pages), torch.int32, device),
                    "kv_len_arr": table.pages.new_zeros(requests),
                }
            return flashinfer.mla.BatchMLAPagedAttentionWrapper(workspace, batch.static, backend="fa2", **buffers)

        lists = (pages.q_starts, pages.starts, pages.pages, pages.kv_lens)
        shapes = (spec.heads, *SIZES, table.page_size)
        with self._wrappers.planning((spec, requests), device, make) as wrapper:
            wrapper.plan(*lists, *shapes, not batch.decode, spec.scale, self._dtype, self._dtype)
        return Absorbed(wrapper)

    def attend(self, spec: LatentSpec, q: Tensor, q_rope: Tensor, latents: Tensor, plan: Any) -> Tensor:
        return plan.wrapper.run(q.contiguous(), q_rope.contiguous(), *latents.split(list(SIZES), -1))
