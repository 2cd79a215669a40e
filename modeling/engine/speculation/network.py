"""Drafters that run a network: a small model, or a head that reads the target's hidden states (EAGLE-3, MTP)."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div, segment_indices, upload
from modeling.attention import Capture, ForwardBatch
from modeling.cache.layout import Layout
from modeling.cache.manager import CacheManager
from modeling.devices import Device
from modeling.engine.runner.batch_builder import BatchBuilder, BatchInputs
from modeling.engine.runner.cuda_graphs import CudaGraphs, GraphKey, graph_shape, pad
from modeling.engine.sampling.sampler import Sampler, SamplingInputs, SamplingNeeds
from modeling.engine.sleep import kv_cache
from modeling.engine.speculation.speculator import Speculator
from modeling.engine.speculation.target_states import TargetStates
from modeling.engine.speculation.verification import LastVerification, followed_rows
from modeling.engine.step import ForwardMode, StepPlan
from modeling.kernels.reference.logits import summarise
from modeling.kernels.reference.sampling import draw
from modeling.layers import CausalLM
from modeling.layers.dispatch import KernelOp, bind_kernels
from modeling.speculation import MAX_DRAFTS, Drafter, DraftRequest, Drafts

T = TypeVar("T", Array, Tensor)


class Network(NamedTuple):
    """A drafter's model with its storage, and how it may run."""

    model: CausalLM
    device: Device
    layout: Layout
    recurrent: Sequence[Tensor]
    capture: Capture
    context: int
    chunk_tokens: int
    sampler: Sampler
    """The target's, whose settings and noise the drafts are drawn with."""
    verified: LastVerification | None
    """The outcome of the target's last verification, if the network will be asked to draft ahead."""


class _Inputs(NamedTuple, Generic[T]):
    batch: BatchInputs[T]
    ids: T
    """[tokens]. One that is on the device is minus its index among the drafts, and after them the verified tokens."""
    hidden_slots: T | None
    """[tokens]: for a head, the slots of the hidden states that it reads."""
    last: T
    """[requests]: the index of the token that each one's draft follows."""
    target_rows: T
    """[requests]: the target's rows, if the drafts follow a verification in flight."""
    draft_slots: T | None
    """[requests]: where their drafts go, as row * MAX_DRAFTS + number. None in a prefill."""
    sampling: SamplingInputs[T] | None
    """For each request, at every position that its draft may come to have. None if all are greedy."""


class ModelDrafter(Drafter):
    """Decodes with a model of the target's vocabulary. Its drafts never leave the device.

    It draws each draft with the Gumbel noise that the target will use at that position. So the closer its distribution
    is to the target's, the more often both draw the same token, at any temperature.

    It has a KV cache of its own, which catches up with a request only when drafts are wanted. A request that does not
    fit there gets no drafts.
    """

    summarise = KernelOp(summarise)
    draw = KernelOp(draw)
    shift = 0
    """The network's position i holds the request's token i + shift."""

    def __init__(self, network: Network) -> None:
        self.network, device = network, network.device
        bind_kernels(self, device.kernels)
        self.graphs = CudaGraphs[None](device)
        self._drafts = torch.zeros(network.layout.requests + 1, MAX_DRAFTS, dtype=torch.int32, device=device.torch)
        self.reset()
        self._builder = BatchBuilder(self._cache.table, device.torch)

    def reset(self) -> None:
        layout = self.network.layout
        self._cache = CacheManager(layout, self.network.context, lambda *_: None)
        self._rows: dict[int, int] = {}
        # By its own rows: the request's key, the true tokens that are computed, and the pages that it may come to need.
        self._keys, self._computed, self._reserved = np.zeros((3, layout.requests + 1), np.int64)
        self._up_to_date: set[int] = set()
        """The keys that the last call drafted for. They have computed whatever was accepted before its drafts."""

    def release(self, key: int, output: Array) -> None:
        self._up_to_date.discard(key)
        if row := self._rows.pop(key, 0):
            self._cache.close(row)
            self._reserved[row] = 0

    def propose(self, requests: Sequence[DraftRequest]) -> Drafts:
        return self._draft(requests, np.array([self._row(request) for request in requests]), None)

    def propose_ahead(self, requests: Sequence[DraftRequest], pending: Array) -> Drafts:
        """Draft after a verification in flight: compute all that it samples, and go on from the last accepted token."""
        rows = [
            self._rows[request.key] if request.key in self._up_to_date and self._fits_in_cache(request, count) else 0
            for request, count in zip(requests, pending.tolist(), strict=True)
        ]
        return self._draft(requests, np.array(rows), pending)

    def _fits_in_cache(self, request: DraftRequest, pending: int = 0) -> bool:
        return 0 < request.limit <= self.network.context - len(request.tokens) - pending

    def _row(self, request: DraftRequest) -> int:
        """The request's row here, with its tokens brought up to date, or 0."""
        cache, tokens = self._cache, request.tokens[self.shift :]
        if not self._fits_in_cache(request):
            return 0
        if request.key not in self._rows:
            length = min(request.max_length - 1, self.network.context)
            pages = ceil_div(length, cache.page_size)
            nothing = cache.match(None, tokens[:0])
            fits = self._reserved.sum() + pages <= cache.layout.pages
            if not fits or (row := cache.open(None, tokens[:0], length, nothing, sharing=False)) is None:
                return 0
            self._rows[request.key], self._keys[row] = row, request.key
            self._computed[row], self._reserved[row] = 0, pages
        row = self._rows[request.key]
        if (first := self._computed[row]) >= len(tokens):  # It has just drafted for these very tokens.
            return 0
        cache.table.tokens_of(row, first, len(tokens))[:] = tokens[first:]
        return row

    @property
    def _vocabulary(self) -> int:
        """The number of ids that the network can read."""
        return self.network.model.vocab_size

    def _draft(self, requests: Sequence[DraftRequest], every_row: Array, pending: Array | None) -> Drafts:
        counts = np.array([request.limit for request in requests]) * (every_row > 0)
        indices = np.flatnonzero(counts)
        rows, ends = every_row[indices], np.array([len(request.tokens) - self.shift for request in requests])[indices]
        self._up_to_date = set(self._keys[rows].tolist())
        if len(rows):
            if pending is None:
                done = self._catch_up(rows, ends, counts.max() + 1) and self._decode(rows, ends, counts[indices], None)
            else:
                done = self._draft_after_verification(rows, ends, pending[indices], counts[indices])
            if not done:  # Its window layers have run out of pages.
                self.reset()
                counts[:] = 0
        return Drafts(counts, self._drafts[upload(every_row, self._drafts.device), : counts.max()])

    def _catch_up(self, rows: Array, ends: Array, max_backlog: int) -> bool:
        """Compute the tokens up to `ends`: `max_backlog` with the first draft, and any more as chunked prefill."""
        while (too_far_behind := (backlog := ends - self._computed[rows]) > max_backlog).any():
            counts = np.diff(((backlog - 1) * too_far_behind).cumsum().clip(max=self.network.chunk_tokens), prepend=0)
            chunk_rows, counts = rows[counts > 0], counts[counts > 0]
            if self._cache.windows:
                chunk_rows, counts = (
                    chunk_rows[:1],
                    np.minimum(
                        counts[:1], self._cache.max_allocatable_len(chunk_rows[0]) - self._computed[chunk_rows[0]]
                    ),
                )
            if not (
                counts[0]
                and self._run(
                    StepPlan(chunk_rows, chunk_rows, self._computed[chunk_rows], counts, 0, chunk_rows[:0]), None
                )
            ):
                return False
            self._computed_up_to(chunk_rows, self._computed[chunk_rows] + counts)
        if not self._run(_decode_plan(rows, ends - backlog, backlog), 0):
            return False
        self._computed_up_to(rows, ends)
        return True

    def _draft_after_verification(self, rows: Array, ends: Array, pending: Array, counts: Array) -> bool:
        self._computed_up_to(rows, ends)
        if not self._cache.allocate_slots(rows, ends + pending + counts - 1):
            return False
        first = _decode_plan(rows, ends, pending)._replace(ahead=True)
        return self._run(first, 0) and self._decode(rows, ends + 1, counts, pending)

    def _computed_up_to(self, rows: Array, ends: Array) -> None:
        self._computed[rows] = ends
        self._cache.free_unneeded_pages(rows, ends)

    def _decode(self, rows: Array, ends: Array, counts: Array, pending: Array | None) -> bool:
        """Each draft after the first, from the one before it. Recurrent state is put back afterwards."""
        recurrent = self.network.recurrent if counts.max() > 1 else ()
        index = upload(rows, self._drafts.device) if recurrent else None
        saved = [part[index] for part in recurrent]
        for draft_index in range(1, counts.max()):
            active = counts > draft_index
            plan = _decode_plan(rows[active], ends[active] + draft_index - 1, np.ones_like(rows[active]))
            if not self._run(plan._replace(ahead=pending is not None), draft_index):
                return False
        for part, before in zip(recurrent, saved, strict=True):
            part[index] = before
        return True

    def _run(self, plan: StepPlan, draft_index: int | None) -> bool:
        """One forward pass, which ends with each request's draft of this number, if there is one."""
        table, key = self._cache.table, None
        if not self._cache.allocate_slots(plan.rows, plan.num_computed + plan.query_lens):
            return False
        needed = Capture.DECODE if plan.mode is ForwardMode.DECODE else Capture.ALWAYS
        capturable = draft_index is not None and self.network.capture >= needed
        needs = self.network.sampler.draft_needs(self._keys[plan.rows])
        if capturable and (shape := graph_shape(plan, self.network.context)):
            key = self.graphs.or_larger(GraphKey(shape, plan.mode, needs=needs))
            plan = pad(plan, key.shape)
        inputs = self._inputs(plan, draft_index, needs, static=key is not None)

        def make_batch(staged: _Inputs[Tensor]) -> ForwardBatch:
            return self._builder.batch(plan, table, None, staged.batch, key is not None)

        self.graphs.run(key, inputs, make_batch, partial(self._work, needs))
        return True

    def _inputs(self, plan: StepPlan, draft_index: int | None, needs: SamplingNeeds, static: bool) -> _Inputs[Array]:
        table = self._cache.table
        keys = self._keys[plan.rows]
        verified = plan.ahead and not draft_index
        moves = self.network.verified is not None and plan.mode is ForwardMode.DECODE
        follows = followed_rows(keys, plan.ahead and not verified) if moves else None
        batch = self._builder.inputs(plan, table, static, follows)
        rows = plan.rows.repeat(plan.query_lens)
        draft_slots = None if draft_index is None else plan.rows * MAX_DRAFTS + draft_index
        if draft_index and draft_slots is not None:
            ids = 1 - draft_slots
        elif verified:
            request, offset = segment_indices(plan.query_lens)
            ids = -(self._drafts.numel() + keys[request] * (MAX_DRAFTS + 1) + offset.clip(max=MAX_DRAFTS))
        else:
            ids = table.tokens[table.token_index(rows, batch.positions)]
        last = batch.q_starts[:-1] if verified else batch.q_starts[1:] - 1
        hidden_slots = self._hidden_slots(rows, batch.positions, bool(draft_index))
        sampling = None
        if needs.noise and draft_index is not None:
            offsets = np.arange(MAX_DRAFTS + 1 if self.network.verified else 1)
            positions = batch.positions[last, None] + self.shift + 1 + offsets
            sampling = self.network.sampler.inputs(keys, positions.ravel(), needs)
        target_rows = followed_rows(keys, plan.ahead)
        return _Inputs(batch, ids.astype(np.int32), hidden_slots, last, target_rows, draft_slots, sampling)

    def _work(self, needs: SamplingNeeds, inputs: _Inputs[Tensor], batch: ForwardBatch) -> None:
        verified, drafts, last = self.network.verified, self._drafts.view(-1), inputs.last
        self._builder.update(inputs.batch, verified)
        known = torch.cat([drafts, verified.tokens.view(-1)]) if verified else drafts
        ids = torch.where(inputs.ids < 0, known[(-inputs.ids).clamp(min=0)], inputs.ids)
        hidden = self._forward(ids.clamp(0, self._vocabulary - 1), batch, inputs.hidden_slots)
        if inputs.draft_slots is not None:
            if not batch.decode:
                hidden = hidden.index_select(
                    0, last + verified.drafts_accepted[inputs.target_rows] if verified else last
                )
            logits = self._logits(hidden, batch)
            tokens = self._sample(logits, inputs, needs) if needs.noise else self._likeliest(logits)
            drafts.index_copy_(0, inputs.draft_slots, tokens)

    def _sample(self, logits: Tensor, inputs: _Inputs[Tensor], needs: SamplingNeeds) -> Tensor:
        assert inputs.sampling
        sampling, verified = inputs.sampling, self.network.verified
        if verified:
            sampling = verified.skip_accepted(sampling, inputs.target_rows, 1)
        assert sampling.settings is not None and sampling.keys is not None
        return self.draw(self._by_target_id(logits), sampling.settings, sampling.keys, needs.truncation).clamp(min=0)

    def _hidden_slots(self, rows: Array, positions: Array, drafted: bool) -> Array | None:
        return None

    def _forward(self, ids: Tensor, batch: ForwardBatch, hidden_slots: Tensor | None) -> Tensor:
        return self.network.model(ids, batch)

    def _logits(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        return self.network.model.logits(hidden)

    def _likeliest(self, logits: Tensor) -> Tensor:
        return self.summarise(logits)[0].clamp(min=0)

    def _by_target_id(self, logits: Tensor) -> Tensor:
        return logits


def _decode_plan(rows: Array, first: Array, counts: Array) -> StepPlan:
    return StepPlan(rows, rows, first, counts, len(rows), rows[:0], verify_width=int(counts.max()))


class HeadDrafter(ModelDrafter):
    """An EAGLE-3 or MTP head. Position i pairs the target's hidden state i with token i + 1.

    After the first draft, the head reads its own states.
    """

    shift = 1

    def __init__(self, network: Network, states: TargetStates) -> None:
        super().__init__(network)
        self._head, self._states = states.head, states

    @property
    def _vocabulary(self) -> int:
        return len(self._head.embed_tokens.weight)

    def _hidden_slots(self, rows: Array, positions: Array, drafted: bool) -> Array:
        if drafted:
            return self._states.first_draft_slot + rows
        return self._states.slots(self._keys[rows], positions)

    def _forward(self, ids: Tensor, batch: ForwardBatch, hidden_slots: Tensor | None) -> Tensor:
        assert hidden_slots is not None
        return self._head(ids, batch, self._states.stored.index_select(0, hidden_slots))

    def _logits(self, hidden: Tensor, batch: ForwardBatch) -> Tensor:
        self._states.stored.index_copy_(0, batch.rows.long() + self._states.first_draft_slot, hidden)
        return super()._logits(hidden, batch)

    def _likeliest(self, logits: Tensor) -> Tensor:
        return self._head.target_ids(super()._likeliest(logits))

    def _by_target_id(self, logits: Tensor) -> Tensor:
        return self._head.target_logits(logits)


class NetworkSpeculator(Speculator):
    """Tells the engine of the network's weights, KV cache and CUDA graphs."""

    def __init__(self, drafter: ModelDrafter, *settings: Any) -> None:
        super().__init__(drafter, drafter.propose_ahead if drafter.network.verified else None, *settings)
        self._model, self.layout = drafter.network.model, drafter.network.layout
        self.graphs = [drafter.graphs]
        self.scratch = list(kv_cache(self._model, self.layout))

    def weights(self) -> Iterable[Tensor]:
        return self._model.parameters()
