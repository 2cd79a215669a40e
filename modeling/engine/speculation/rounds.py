"""The base of drafters that make all drafts of a round in one call of their network, and so in one CUDA graph."""

from abc import abstractmethod
from functools import partial
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, padded
from modeling.attention import ForwardBatch
from modeling.cache.block_table import BlockTable
from modeling.engine.runner.batch_builder import BatchBuilder, BatchInputs
from modeling.engine.runner.cuda_graphs import GraphKey, GraphShape, decode_shape, pad
from modeling.engine.sampling.sampler import SamplingInputs, SamplingNeeds
from modeling.engine.speculation.network import NetworkDrafter
from modeling.engine.speculation.verification import followed_rows
from modeling.engine.step import StepPlan
from modeling.layers.draft_head import Pick
from modeling.speculation import MAX_DRAFTS

T = TypeVar("T", Array, Tensor)
MAX_GRAPH_TOKENS = 1024
"""A larger round takes the device longer than the host."""


class Anchors(NamedTuple):
    """The last token that the host has of each request."""

    keys: Array
    ids: Array
    positions: Array


class _Inputs(NamedTuple, Generic[T]):
    batch: BatchInputs[T]
    rows: T
    anchors: T
    target_rows: T
    """The target's rows, if the drafts follow a verification in flight. Then that has the true anchors."""
    sampling: SamplingInputs[T] | None
    """For each request, at every position that a draft may come to have. None if all are greedy."""


class RoundDrafter(NetworkDrafter):
    _builder: BatchBuilder

    @abstractmethod
    def _round(self, anchors: Tensor, rows: Tensor, batch: ForwardBatch, count: int, pick: Pick) -> Tensor:
        """[count, requests] drafts."""

    def _run_round(self, plan: StepPlan, table: BlockTable, anchors: Anchors, count: int) -> None:
        """Leave `count` drafts for each row of `plan` in `_drafts`."""
        network, key = self.network, None
        needs, shape = network.sampler.draft_needs(anchors.keys), decode_shape(len(plan.rows))
        if shape and network.capture >= plan.mode.capture and shape.requests * plan.verify_width <= MAX_GRAPH_TOKENS:
            shape = GraphShape(shape.requests * plan.verify_width, shape.requests)
            key = GraphKey(shape, plan.mode, needs=needs, width=count)
            plan = pad(plan, shape)
        keys, ids, positions = (padded(column, len(plan.rows)) for column in anchors)
        target_rows, sampling = followed_rows(keys, plan.ahead), None
        if needs.noise:
            offsets = np.arange(1, 1 + count + MAX_DRAFTS * bool(network.verified))
            sampling = network.sampler.inputs(keys, (positions[:, None] + offsets).ravel(), needs)
        batch = self._builder.inputs(plan, table, key is not None, target_rows if network.verified else None)

        def make_batch(staged: _Inputs[Tensor]) -> ForwardBatch:
            return self._builder.batch(plan, table, None, staged.batch, key is not None)

        inputs = _Inputs(batch, plan.rows, ids.astype(np.int32), target_rows, sampling)
        self.graphs.run(key, inputs, make_batch, partial(self._work, count, needs))

    def _work(self, count: int, needs: SamplingNeeds, inputs: _Inputs[Tensor], batch: ForwardBatch) -> None:
        verified, anchors, sampling, requests = self.network.verified, inputs.anchors, inputs.sampling, len(inputs.rows)
        self._builder.update(inputs.batch, verified)
        if verified:
            rows = inputs.target_rows
            anchors = torch.where(rows < 0, anchors, verified.tokens[rows, verified.drafts_accepted[rows]].clamp(min=0))
            sampling = sampling and verified.skip_accepted(sampling, rows, count)
        by_draft = sampling and sampling.map(lambda x: x.unflatten(0, (requests, count)).transpose(0, 1).flatten(0, 1))

        def pick(logits: Tensor, first: int) -> Tensor:
            return self._pick(logits, by_draft and by_draft.map(lambda x: x[first * requests :][: len(logits)]), needs)

        self._drafts[:, :count].index_copy_(0, inputs.rows, self._round(anchors, inputs.rows, batch, count, pick).T)
