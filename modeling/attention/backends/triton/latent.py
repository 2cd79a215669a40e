"""MLA on the Triton kernels."""

from dataclasses import replace

import torch
from torch import Tensor

from modeling.arrays import ceil_div
from modeling.attention import AttentionSpec, Capture, ForwardBatch, LayerState, Plan, copied, matched
from modeling.attention.backends.mla import LatentBackend
from modeling.attention.backends.triton.dense import Dense, DensePlan
from modeling.attention.backends.triton.work import Work, plan_unsplit_work, plan_work
from modeling.attention.specs.latent import LatentInputs, LatentSpec
from modeling.kernels.triton.attention.mla import Tile, attend, choose_tile, per_head, write
from modeling.kernels.triton.attention.paged import merge, new_partials
from modeling.kernels.triton.attention.rotary import Rotary
from modeling.kernels.triton.launch import gpu_info

MAX_RANK = 512
MAX_ROTARY = 64


class Write(Plan):
    positions: Tensor = copied()
    slots: Tensor = copied()
    frequencies: Tensor = copied()


class Absorbed(Plan):
    pages: Tensor = copied()
    positions: Tensor = copied()
    work: Work = copied()
    tile: Tile = matched()


class Latent(LatentBackend):
    def __init__(self) -> None:
        self._dense = Dense()
        self._dtype = torch.float32

    def unsupported(self, spec: LatentSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        limits = {
            f"a latent of {spec.rank} exceeds {MAX_RANK}": spec.rank > MAX_RANK,
            f"a rotary key of {spec.rotary.width} exceeds {MAX_ROTARY}": spec.rotary.width > MAX_ROTARY,
        }
        reasons = [reason for reason, holds in limits.items() if holds]
        return reasons + self._dense.unsupported(replace(spec.as_dense(), cache_dtype=spec.cache_dtype), device, dtype)

    def capture(self, spec: LatentSpec) -> Capture:
        return Capture.ALWAYS

    def follows_positions(self, spec: LatentSpec) -> bool:
        return not spec.invariant

    def prepare(self, specs: object, device: torch.device, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._dense.prepare(specs, device, dtype)

    def plan_write(self, spec: LatentSpec, batch: ForwardBatch) -> Write:
        frequencies = self.constant(spec.rotary.frequencies, batch.device)
        return Write(positions=batch.positions, slots=batch.table.slots, frequencies=frequencies)

    def plan_absorbed(self, spec: LatentSpec, batch: ForwardBatch) -> Absorbed:
        tile = choose_tile(spec.rank, spec.rotary.width, self._dtype, batch.device, spec.cache_dtype is not None)
        slots = max(gpu_info(batch.device).sms * tile.resident // ceil_div(spec.heads, tile.rows), 1)
        tokens = max(tile.rows // spec.heads, 1)
        if spec.invariant:
            work = plan_unsplit_work(batch, batch.table, None, tokens)
        else:
            work = plan_work(batch, batch.table, None, tokens, slots, share=tokens > 1, verify_tokens=tokens)
        return Absorbed(pages=batch.table.pages, positions=batch.positions, work=work, tile=tile)

    def plan_dense(self, spec: AttentionSpec, batch: ForwardBatch) -> DensePlan:
        return self._dense.plan(spec, batch)

    def write(self, spec: LatentSpec, inputs: LatentInputs, latents: Tensor, plan: Write) -> Tensor:
        rotary = Rotary(plan.frequencies, spec.rotary.mscale, spec.rotary.adjacent, 0)
        return write(inputs.q, inputs.latent, inputs.rotary_key, latents, plan.positions, plan.slots, rotary)

    def absorbed(
        self, spec: LatentSpec, q_nope: Tensor, q_rope: Tensor, kv_b_weight: Tensor, latents: Tensor, plan: Absorbed
    ) -> Tensor:
        q_absorbed = per_head(q_nope, kv_b_weight[:, : spec.nope_dim], spec.invariant)
        attn_output = self.attend(spec, q_absorbed, q_rope, latents, plan)
        return per_head(attn_output, kv_b_weight[:, spec.nope_dim :].mT, spec.invariant)

    def attend(self, spec: LatentSpec, q: Tensor, q_rope: Tensor, latents: Tensor, plan: Absorbed) -> Tensor:
        """The mix of latents that each head's query [`q` | `q_rope`] asks for."""
        out = q.new_empty(q.shape)
        prefill, decode, shared, spans = plan.work.lists()
        partials = new_partials(spans, plan.work.partial_rows, spec.heads, spec.rank)
        for items, positions in ((prefill, None), (decode, plan.positions), (shared, None)):
            if len(items):
                attend(q, q_rope, latents, out, items, plan.pages, spec.scale, plan.tile, partials, positions)
        if len(spans):
            merge(out, partials)
        return out

    def dense(self, spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, plan: DensePlan) -> Tensor:
        return self._dense.attend(spec, q, LayerState(0, {"keys": keys, "values": values}), plan)
