"""Each token's preceding ids, read through the block table in plain torch."""

import torch
from torch import Tensor

from modeling.attention import Backend, ForwardBatch, LayerState, Plan, copied
from modeling.attention.backends.indexer import page_starts
from modeling.attention.specs.token_history import TokenHistorySpec


class HistoryPlan(Plan):
    pages: Tensor = copied()
    starts: Tensor = copied()
    positions: Tensor = copied()
    slots: Tensor = copied()


class TokenHistory(Backend[TokenHistorySpec]):
    def unsupported(self, spec: TokenHistorySpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []

    def follows_positions(self, spec: TokenHistorySpec) -> bool:
        return True

    def plan(self, spec: TokenHistorySpec, batch: ForwardBatch, into: HistoryPlan | None = None) -> HistoryPlan:
        table = batch.table
        return HistoryPlan(table.pages, page_starts(batch), batch.positions, table.slots).place(batch.device, into)

    def run(self, spec: TokenHistorySpec, inputs: Tensor, state: LayerState, plan: HistoryPlan) -> Tensor:
        page, ids = state["ids"].shape[1], state["ids"].view(-1)
        ids[plan.slots] = inputs.to(ids.dtype)
        wanted = plan.positions[:, None] - torch.arange(spec.length, device=ids.device)
        stored = wanted.clamp(min=0)
        slots = plan.pages[plan.starts[:, None] + stored // page] * page + stored % page
        return ids[slots].masked_fill_(wanted < 0, -1).to(inputs.dtype)
