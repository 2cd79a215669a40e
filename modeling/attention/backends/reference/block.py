"""A block drafter's attention in plain torch."""

import numpy as np
from torch import Tensor

from modeling.attention import AttentionInputs, ForwardBatch, LayerState
from modeling.attention.backends.reference.blocks import cut_into_blocks
from modeling.attention.backends.reference.dense import Dense, DensePlan, apply_rope_and_store, plan_rope
from modeling.attention.backends.variants import OnDense
from modeling.attention.specs.block import BlockSpec, ContextInputs


class BlockBackend(OnDense):
    dense_class = Dense

    def plan(self, spec: BlockSpec, batch: ForwardBatch, into: DensePlan | None = None) -> DensePlan:
        table, blocks = batch.table_for(spec.dense.lifetime), []
        if batch.verify:
            last = batch.last_visible() if spec.causal else np.repeat(batch.kv_lens_host - 1, spec.size)
            blocks = cut_into_blocks(batch, table, spec.dense.window, last)
        if spec.anchored:
            blocks = [block._replace(q_positions=block.q_positions[:, :1]) for block in blocks]
        rope = plan_rope(spec.dense.rotary, batch, self)
        return DensePlan(table.slots.long(), blocks, rope, None).place(batch.device, into)

    def run(
        self, spec: BlockSpec, inputs: AttentionInputs | ContextInputs, state: LayerState, plan: DensePlan
    ) -> Tensor:
        if isinstance(inputs, ContextInputs):
            return apply_rope_and_store(AttentionInputs(inputs.k, *inputs), state, plan.slots, plan.cos_sin)[1]
        return self._dense.run(spec.dense, inputs, state, plan)
