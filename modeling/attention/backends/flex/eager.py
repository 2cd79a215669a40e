"""FlexAttention's arithmetic in plain torch, on the tiles of the `torch` backend. Nothing is compiled."""

import torch
from torch import Tensor

from modeling.attention import AttentionInputs, AttentionSpec, ForwardBatch, LayerState, Plan, Spec, rebound
from modeling.attention.backends.flex.base import FlexAttention
from modeling.attention.backends.flex.mods import Mod, Mods, evaluate
from modeling.attention.backends.reference.blocks import Block, cut_into_blocks
from modeling.attention.backends.reference.dense import apply_rope_and_store, plan_rope
from modeling.kernels.reference.attention import attend, gather
from modeling.kernels.reference.rotary import CosSin, apply_rope


class EagerPlan(Plan):
    slots: Tensor = rebound()
    blocks: list[Block] = rebound()
    cos_sin: CosSin | None = rebound()
    masks: dict[tuple[Mod | None, int], Tensor] = rebound()
    """By `mask_mod` and block: [N, 1, Q, K], from the first layer that had it. Masks by head are too large to keep."""


def _positions(block: Block, visible: Tensor) -> tuple[Tensor, Tensor]:
    """[N, Q] and [N, K]. Padding repeats the last key, so that a mod meets no position past its request."""
    last = torch.where(visible.any(1), block.k_positions[:, 0], 0).amax(1, keepdim=True)
    return block.q_positions[..., 0].int(), block.k_positions[:, 0].minimum(last).int()


class EagerFlex(FlexAttention):
    def unsupported(self, spec: Spec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []

    def _plan(self, spec: AttentionSpec, batch: ForwardBatch, into: EagerPlan | None) -> EagerPlan:
        table = batch.table_for(spec.lifetime)
        last = batch.last_visible() if spec.bidirectional and batch.images.blocks_host is not None else None
        blocks, rope = cut_into_blocks(batch, table, spec.window, last), plan_rope(spec.rotary, batch, self)
        return EagerPlan(table.slots.long(), blocks, rope, {}).place(batch.device, into)

    def _store(self, spec: AttentionSpec, inputs: AttentionInputs, state: LayerState, plan: EagerPlan) -> Tensor:
        return apply_rope_and_store(inputs, state, plan.slots, plan.cos_sin)[0]

    def _rotate(self, spec: AttentionSpec, q: Tensor, plan: EagerPlan) -> Tensor:
        return q if plan.cos_sin is None else apply_rope(q, plan.cos_sin)

    def _attend(
        self, spec: AttentionSpec, mods: Mods, q: Tensor, state: LayerState, plan: EagerPlan, sinks: Tensor | None
    ) -> Tensor:
        out = q.new_empty(len(q), spec.heads, spec.value_dim)
        for index, block in enumerate(plan.blocks):
            keys, values = (gather(state[name], block.slots, q.dtype) for name in ("keys", "values"))
            if (visible := plan.masks.get((mods.mask, index))) is None:
                visible = block.visible(spec.window)[:, None]
                if mods.mask:
                    visible = visible & evaluate(mods.mask, mods.mask_heads, *_positions(block, visible[:, 0]))
                if mods.mask_heads == 1:
                    plan.masks[mods.mask, index] = visible
            if mods.score or mods.mask_heads > 1 or spec.alibi:
                attended = self._attend_block(mods, spec, block, q[block.tokens], keys, values, visible, sinks)
            else:
                attended = attend(q[block.tokens], keys, values, visible[:, 0], spec.scale, spec.soft_cap, None, sinks)
                attended = attended.masked_fill(~visible[:, 0].any(-1)[..., None, None], 0)
            out[block.tokens] = attended
        return out

    def _attend_block(
        self,
        mods: Mods,
        spec: AttentionSpec,
        block: Block,
        q: Tensor,
        keys: Tensor,
        values: Tensor,
        visible: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        """As the kernel `attend`, with a mask by head and a `score_mod`. A query that sees no key gets zeros."""
        tiles, queries = q.shape[:2]
        rows = q.transpose(1, 2).reshape(tiles, spec.kv_heads, -1, spec.head_dim).float()
        scores = (rows @ keys.permute(0, 2, 3, 1).float() * spec.scale).view(tiles, spec.heads, queries, -1)
        if spec.soft_cap:
            scores = spec.soft_cap * torch.tanh(scores / spec.soft_cap)
        if spec.alibi:
            slopes = self.constant(spec.alibi, q.device)
            scores = scores + slopes[:, None, None] * (block.k_positions - block.q_positions)[:, None]
        if mods.score:
            scores = evaluate(mods.score, spec.heads, *_positions(block, block.visible(spec.window)), scores).float()
        scores = scores.masked_fill(~visible, -torch.inf)
        weights = scores.softmax(-1).reshape(tiles, spec.kv_heads, -1, scores.shape[-1])
        out = (weights @ values.transpose(1, 2).float()).view(tiles, spec.heads, queries, -1)
        if sinks is not None:
            out = out * torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks.float()[:, None, None])
        return out.masked_fill(scores.amax(-1, keepdim=True).isneginf(), 0).transpose(1, 2).to(q.dtype)
