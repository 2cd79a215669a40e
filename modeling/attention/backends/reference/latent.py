"""MLA in plain torch."""

import torch
from torch import Tensor

from modeling.attention import AttentionSpec, ForwardBatch, Plan, rebound
from modeling.attention.backends.mla import LatentBackend
from modeling.attention.backends.reference.blocks import Block, cut_into_blocks, cut_into_tokens
from modeling.attention.specs.latent import LatentInputs, LatentSpec
from modeling.kernels.reference.attention import attend, gather, store
from modeling.kernels.reference.rotary import CosSin, apply_rope, cos_sin


class Write(Plan):
    slots: Tensor = rebound()
    cos_sin: CosSin = rebound()


class Blocks(Plan):
    blocks: list[Block] = rebound()


class Latent(LatentBackend):
    def unsupported(self, spec: LatentSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []

    def plan_write(self, spec: LatentSpec, batch: ForwardBatch) -> Write:
        frequencies = self.constant(spec.rotary.frequencies, batch.device)
        rope = cos_sin(batch.positions, frequencies, spec.rotary.mscale, spec.rotary.adjacent, 0)
        return Write(slots=batch.table.slots.long(), cos_sin=rope)

    def plan_absorbed(self, spec: LatentSpec, batch: ForwardBatch) -> Blocks:
        return Blocks(blocks=(cut_into_tokens if spec.invariant else cut_into_blocks)(batch, batch.table, None))

    def plan_dense(self, spec: AttentionSpec, batch: ForwardBatch) -> list[Block]:
        return cut_into_blocks(batch, batch.table, None)

    def write(self, spec: LatentSpec, inputs: LatentInputs, latents: Tensor, plan: Write) -> Tensor:
        key = apply_rope(inputs.rotary_key[:, None], plan.cos_sin)[:, 0]
        store(latents, plan.slots, torch.cat([inputs.latent, key], -1))
        return apply_rope(inputs.q[..., spec.nope_dim :], plan.cos_sin)

    def absorbed(
        self, spec: LatentSpec, q_nope: Tensor, q_rope: Tensor, kv_b_weight: Tensor, latents: Tensor, plan: Blocks
    ) -> Tensor:
        def per_head(x: Tensor, weight: Tensor) -> Tensor:
            if spec.invariant:
                return torch.stack([torch.bmm(token[:, None].clone(), weight)[:, 0] for token in x.contiguous()])
            return torch.einsum("thi,hio->tho", x, weight)

        q = torch.cat([per_head(q_nope, kv_b_weight[:, : spec.nope_dim]), q_rope], -1)
        attn_output = q.new_empty(*q.shape[:2], spec.rank)
        for block in plan.blocks:
            # All heads read the same keys, so they become more queries of a single head.
            rows = q[block.tokens].flatten(1, 2)[:, :, None]
            stored = gather(latents, block.slots, q.dtype)[:, :, None]
            out = attend(rows, stored, stored, block.visible(None).repeat_interleave(spec.heads, 1), spec.scale)
            attn_output[block.tokens] = out[:, :, 0, : spec.rank].unflatten(1, (-1, spec.heads))
        return per_head(attn_output, kv_b_weight[:, spec.nope_dim :].mT)

    def dense(self, spec: AttentionSpec, q: Tensor, keys: Tensor, values: Tensor, plan: list[Block]) -> Tensor:
        out = q.new_empty(*q.shape[:2], spec.value_dim)
        for block in plan:
            k, v = gather(keys, block.slots, q.dtype), gather(values, block.slots, q.dtype)
            out[block.tokens] = attend(q[block.tokens], k, v, block.visible(None), spec.scale)
        return out
