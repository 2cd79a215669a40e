"""Dense attention in plain torch."""

import torch

from modeling.attention import AttentionInputs, AttentionSpec, Backend, ForwardBatch, LayerState, Plan, rebound
from modeling.attention.backends.constants import Constants
from modeling.attention.backends.reference.blocks import Block, cut_into_blocks, cut_into_tokens
from modeling.attention.spec import RotarySpec
from modeling.kernels.reference.attention import attend, gather, store
from modeling.kernels.reference.rotary import Rotation, rotate, rotation


class DensePlan(Plan):
    slots: torch.Tensor = rebound()
    blocks: list[Block] = rebound()
    rotation: Rotation | None = rebound()


def plan_rotation(rotary: RotarySpec | None, batch: ForwardBatch, constants: Constants) -> Rotation | None:
    if rotary is None:
        return None
    frequencies = constants(rotary.frequencies, batch.device)
    return rotation(batch.positions, frequencies, rotary.amplitude, rotary.adjacent, rotary.offset)


def rotated(inputs: AttentionInputs, turn: Rotation | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The queries and keys."""
    return (inputs.q, inputs.k) if turn is None else (rotate(inputs.q, turn), rotate(inputs.k, turn))


def rotate_and_store(
    inputs: AttentionInputs, state: LayerState, slots: torch.Tensor, turn: Rotation | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the turned queries and keys."""
    q, k = rotated(inputs, turn)
    store(state["keys"], slots, k)
    store(state["values"], slots, inputs.v)
    return q, k


class Dense(Backend[AttentionSpec]):
    def __init__(self) -> None:
        self._constants = Constants()

    def unsupported(self, spec: AttentionSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []

    def plan(self, spec: AttentionSpec, batch: ForwardBatch, into: DensePlan | None = None) -> DensePlan:
        table, turn = batch.table_for(spec.lifetime), plan_rotation(spec.rotary, batch, self._constants)
        blocks = (cut_into_tokens if spec.invariant else cut_into_blocks)(batch, table, spec.window)
        return DensePlan(slots=table.slots.long(), blocks=blocks, rotation=turn).place(batch.device, into)

    def run(self, spec: AttentionSpec, inputs: AttentionInputs, state: LayerState, plan: DensePlan) -> torch.Tensor:
        q, _ = rotate_and_store(inputs, state, plan.slots, plan.rotation)
        return self.attend(spec, q, state, plan, inputs.sinks)

    def attend(
        self,
        spec: AttentionSpec,
        q: torch.Tensor,
        state: LayerState,
        plan: DensePlan,
        sinks: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Attention of rotated queries over keys that are already stored."""
        out = q.new_empty(q.shape[0], spec.heads, spec.value_dim)
        for block in plan.blocks:
            bias = None
            if spec.alibi:
                slopes = self._constants(spec.alibi, q.device)
                bias = slopes[:, None, None] * (block.k_positions - block.q_positions)[:, None]
            keys, values = gather(state["keys"], block.slots, q.dtype), gather(state["values"], block.slots, q.dtype)
            out[block.tokens] = attend(
                q[block.tokens], keys, values, block.visible(spec.window), spec.scale, spec.soft_cap, bias, sinks
            )
        return out
