"""What the device gets for a step, and the token ids that it keeps from one step to the next."""

from functools import lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, segment_indices, upload
from modeling.cache.block_table import BlockTable
from modeling.engine.runner.batch_builder import BatchInputs
from modeling.engine.sampling.sampler import SamplingInputs
from modeling.engine.step import StepPlan
from modeling.speculation import MAX_DRAFTS

T = TypeVar("T", Array, Tensor)
NO_DRAFT = -2
"""Pads the row past a request's drafts. No sampled token equals it."""


class StepInputs(NamedTuple, Generic[T]):
    """A step's inputs: arrays on the host, and tensors once they are staged."""

    batch: BatchInputs[T]
    ids: T | None
    """[tokens], or None for decode. An id that the host may lack is minus its index in the `TokenBuffer`."""
    adapters: T | None
    """[tokens], where the step mixes adapters."""
    logits_indices: T | None
    """[R * k]: the tokens whose logits are needed. None for decode, where all are."""
    drafts: T | None
    """[R, k - 1]: indices into the `TokenBuffer`."""
    sampling: SamplingInputs[T] | None
    extensions: tuple[Any, ...] = ()
    """The `ExtensionInputs.arrays` of each extension that has any."""


class TokenBuffer:
    """The device's token ids: the one that each row last sampled, then the step's drafts, and last NO_DRAFT."""

    def __init__(self, rows: int, device: torch.device) -> None:
        self._rows = rows
        self._tokens = torch.zeros(rows * (1 + MAX_DRAFTS) + 1, dtype=torch.int32, device=device)
        self._tokens[-1] = NO_DRAFT

    def prefill_ids(self, plan: StepPlan, table: BlockTable, positions: Array) -> Array:
        ids = table.tokens[table.token_index(plan.rows.repeat(plan.query_lens), positions)]
        ids[: plan.num_decodes] = -plan.rows[: plan.num_decodes]
        return ids

    def verification(self, plan: StepPlan) -> tuple[Array, Array, Array]:
        """The `ids`, `logits_indices` and `drafts` of a step with drafts."""
        return _verification(tuple(plan.rows.tolist()), tuple(plan.query_lens.tolist()), plan.verify_width, self._rows)

    def put_drafts(self, drafts: Array | Tensor) -> Tensor:
        buffer = self._tokens[self._rows :][: drafts.shape[0] * drafts.shape[1]].view(drafts.shape)
        return upload(drafts, buffer.device, into=buffer)

    def put_sampled(self, rows: Tensor, tokens: Tensor) -> None:
        self._tokens.index_copy_(0, rows, tokens.clamp(min=0))

    def input_ids(self, inputs: StepInputs[Tensor]) -> Tensor:
        if (ids := inputs.ids) is None:
            return self._tokens[inputs.batch.rows]
        return torch.where(ids < 0, self._tokens[(-ids).clamp(min=0)], ids)

    def drafts(self, inputs: StepInputs[Tensor]) -> Tensor | None:
        return None if inputs.drafts is None else self._tokens[inputs.drafts]


@lru_cache(8)  # They seldom change from one step to the next.
def _verification(
    rows: tuple[int, ...], counts: tuple[int, ...], width: int, first_draft: int
) -> tuple[Array, Array, Array]:
    (request, offset), lengths, columns = segment_indices(np.array(counts)), np.array(counts)[:, None], np.arange(width)
    row = np.array(rows)[request]
    ids = -np.where(offset == 0, row, (first_draft + request * (width - 1) + offset - 1) * (row > 0))
    indices = lengths.cumsum(0) - lengths + np.minimum(columns, lengths - 1)
    return ids.astype(np.int32), indices.ravel(), np.where(columns < lengths, -ids[indices], -1)[:, 1:]
