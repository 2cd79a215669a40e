"""A block drafter's attention on the Triton kernels."""

from dataclasses import replace

from torch import Tensor

from modeling.attention import AttentionInputs, ForwardBatch, LayerState
from modeling.attention.backends.triton.dense import Dense, DensePlan
from modeling.attention.backends.variants import OnDense
from modeling.attention.specs.block import BlockSpec, ContextInputs
from modeling.kernels.triton.attention.paged import BlockMask


class BlockBackend(OnDense):
    dense_class = Dense

    def follows_positions(self, spec: BlockSpec) -> bool:
        return True

    def plan(self, spec: BlockSpec, batch: ForwardBatch, into: DensePlan | None = None) -> DensePlan:
        """The work items start early enough for any token of a block. The kernel skips what the window leaves out."""
        window = spec.dense.window
        return self._dense.plan(replace(spec.dense, window=window + spec.size) if window else spec.dense, batch, into)

    def run(
        self, spec: BlockSpec, inputs: AttentionInputs | ContextInputs, state: LayerState, plan: DensePlan
    ) -> Tensor:
        if isinstance(inputs, ContextInputs):
            return self._dense.store(spec.dense, AttentionInputs(inputs.k, *inputs), state, plan)
        q = self._dense.store(spec.dense, inputs, state, plan)
        return self._dense.attend(spec.dense, q, state, plan, block=BlockMask(spec.size, spec.causal, spec.anchored))
