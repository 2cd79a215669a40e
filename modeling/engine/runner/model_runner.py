"""Turns a step's plan into device work, eagerly or by replaying a CUDA graph. It never waits for the device."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.arrays import Array, padded, upload
from modeling.attention import Capture, ForwardBatch, StatefulLayer
from modeling.cache.layout import Layout
from modeling.engine.extension import EngineExtension, InputKind
from modeling.engine.request import Request
from modeling.engine.runner.batch_builder import BatchBuilder
from modeling.engine.runner.cuda_graphs import (
    PREFILL_TOKENS,
    CudaGraphs,
    GraphKey,
    GraphShape,
    exact_decode_shape,
    graph_shape,
    pad,
)
from modeling.engine.runner.hidden_states import read_hidden_states, with_all_hidden_states
from modeling.engine.runner.staging import Staged
from modeling.engine.runner.step_inputs import NO_DRAFT, StepInputs, TokenBuffer
from modeling.engine.sampling.hooks import bitmasks, pause
from modeling.engine.sampling.sampler import Sampler, SamplerOutput, SamplingInputs, SamplingNeeds
from modeling.engine.scheduling.running_batch import RunningBatch
from modeling.engine.speculation.rollback import Rollback, Verified
from modeling.engine.speculation.verification import LastVerification, followed_rows
from modeling.engine.step import ForwardMode, StepOutput, StepPlan
from modeling.loading.plan import LoadPlan
from modeling.lora.manager import MIXED, Adapters
from modeling.parallel.process_group import Ranks
from modeling.speculation import MAX_DRAFTS


class ForwardOutput(NamedTuple):
    """The tensors of a forward pass, valid until the next one. Each may end with padding."""

    hidden: Tensor
    logits: Tensor | None
    """The logits of a step with constraints or requests that pause, which samples outside its CUDA graph."""
    sampled: SamplerOutput | None
    unsettled: dict[StatefulLayer[Any], Any]


class Launched(NamedTuple):
    """A forward pass in the device's queue."""

    plan: StepPlan
    logits: Tensor | None
    """Set until `ModelRunner.sample` has run the hooks."""
    output: Callable[[], StepOutput] = StepOutput.empty
    """Waits for the device."""


def _requests_at(indices: Array, rows: Array, running: RunningBatch) -> dict[int, Request]:
    return dict(zip(indices.tolist(), map(running.requests.__getitem__, rows[indices].tolist()), strict=True))


class ModelRunner:
    """Runs the model on a step's plan, and samples. `verified` is given if verifications may overlap."""

    def __init__(
        self,
        plan: LoadPlan,
        layout: Layout,
        recurrent: Sequence[Tensor],
        capture: Capture,
        adapters: Adapters,
        sampler: Sampler,
        builder: BatchBuilder,
        verified: LastVerification | None,
        extensions: Sequence[EngineExtension],
        ranks: Ranks,
    ) -> None:
        self.model = model = plan.model
        self.device = device = plan.device
        self.capture = capture
        self.adapters = adapters
        self.verified = verified
        self.ranks = ranks
        self._context = plan.context
        self._extensions = extensions
        self.ran_with_hooks = False
        """Whether a step has run with a user's hook on a module. The engine clears it."""
        self.sampler = sampler
        self.graphs = CudaGraphs[ForwardOutput](device)
        self.max_graph_tokens = PREFILL_TOKENS[-1]
        """The longest prefill that runs as a graph. The warm-up raises it."""
        self._builder = builder
        self.rollback = Rollback(model, recurrent, self._builder, device)
        self._tokens = TokenBuffer(layout.requests + 1, device.torch)
        self._drafts_on_host: Callable[[], Tensor] | None = None
        self._resumed_rows = b"", torch.empty(0)
        """Those of the last `take_tokens`, as bytes and on the device."""

    def admit(self, row: int, request: Request) -> None:
        self.sampler.admit(row, request)

    def roll_back(self, kept: Array, running: RunningBatch) -> None:
        self.rollback.restore(kept, running.table, running.prompt_lens)

    @property
    def commits_on_device(self) -> bool:
        return self.rollback.commits_on_device

    def can_verify(self, running: RunningBatch) -> bool:
        """Whether the running requests fit in one step with drafts."""
        if not (running.requests and self.rollback.fits(len(running.requests))):
            return False
        return not (self.adapters.loaded and np.ptp(self.adapters.passes(running.adapter[list(running.requests)])))

    def run(self, plan: StepPlan, running: RunningBatch, all_hidden_states: bool = False) -> list[Launched]:
        """Queue a step. Adapters that cannot share a forward pass get one each; they share no pages either.

        With `all_hidden_states` there is no CUDA graph, and readers get hidden states of [tokens, layers + 1, hidden].
        """
        parts = [plan]
        if self.adapters.loaded and np.ptp(passes := self.adapters.passes(running.adapter[plan.rows])):
            parts = [plan.select(np.flatnonzero(passes == number)) for number in np.unique(passes)]
        launched = []
        for part in parts:
            hidden, logits, sampled, _ = self._forward(part, running, all_hidden_states)
            output = StepOutput.empty if sampled is None else self._download(sampled, np.ones_like(part.sample_indices))
            launched.append(Launched(part, logits.clone() if logits is not None and parts[1:] else logits, output))
            read_hidden_states(part, running, hidden, self.adapters)
        return launched

    def dummy_run(self, plan: StepPlan, running: RunningBatch) -> None:
        """Queue a step of padding requests, for the kernels that it compiles and the CUDA graph that it leaves."""
        if sampled := self._forward(plan, running, False).sampled:
            self._download(sampled, plan.query_lens)

    def sample(self, launched: Launched, running: RunningBatch) -> Launched:
        """If the step has hooks, run them and then the sampler. Earlier steps must be committed."""
        if launched.logits is None:
            return launched
        plan, device = launched.plan, self.device.torch
        rows = plan.rows[plan.sample_indices]
        drafts = np.zeros((len(plan.sample_indices), 0), np.int32)
        if plan.verify_width > 1 and self._drafts_on_host:
            has_draft = np.arange(1, plan.verify_width) < plan.query_lens[:, None]
            drafts = np.where(has_draft, self._drafts_on_host().numpy(), NO_DRAFT)
        current = running.serial[rows] == plan.serials[plan.sample_indices]
        logits = launched.logits[: len(rows) * plan.verify_width]
        pauses = current & running.pauses[rows]
        sampled, constrained = current & ~pauses, np.flatnonzero(current & ~pauses & running.has_hook[rows])
        if pauses.any():
            lengths = running.host_lens[rows] - running.prompt_lens[rows]
            pause(_requests_at(np.flatnonzero(pauses), rows, running), lengths, logits)
        if not sampled.any():
            return Launched(plan, None, partial(StepOutput.empty, len(rows)))
        scores = logits
        if len(constrained):
            requests, outputs = _requests_at(constrained, rows, running), running.outputs(rows[constrained])
            scores = self.sampler.apply_bitmask(logits, bitmasks(requests, outputs, drafts, logits))
        needs = self.sampler.needs(rows)
        positions = running.host_lens[rows, None] + np.arange(plan.verify_width)
        inputs = Staged(self.sampler.inputs(rows * sampled, positions.ravel(), needs), device).tensors
        output = self._sample(logits, scores, inputs, needs, upload(drafts, device) if plan.verify_width > 1 else None)
        if output.accepted is not None and self.commits_on_device:
            last = self.rollback.last
            assert last
            self.rollback.commit(last.unsettled, F.pad(output.accepted, (0, len(last.plan.rows) - len(rows))))
        return Launched(plan, None, self._download(output, sampled))

    def take_tokens(self, plan: StepPlan, indices: Array, tokens: Tensor) -> Launched:
        """Go on as if the requests of `plan` had sampled `tokens[indices]`. The indices rise."""
        if (key := plan.rows.tobytes()) != self._resumed_rows[0]:
            self._resumed_rows = key, upload(plan.rows, tokens.device)
        tokens = tokens if len(indices) == len(tokens) else tokens[upload(indices, tokens.device)]
        self._tokens.put_sampled(self._resumed_rows[1], tokens)
        return Launched(plan, None, self._download(SamplerOutput(tokens[:, None]), np.ones_like(indices)))

    def forget_graphs(self, adapters: Collection[int] | None = None) -> None:
        """Drop the CUDA graphs of these adapters, or all, before the tensors that they read go away."""
        self.device.synchronize()
        every: list[CudaGraphs[Any]] = [
            self.graphs,
            self.rollback.graphs,
            *(graphs for extension in self._extensions for graphs in extension.graphs),
        ]
        dropped = [graphs.forget(adapters) for graphs in every]
        if any(dropped) and not any(every):
            self.device.release()

    def release(self) -> None:
        """Drop the CUDA graphs and all buffers that are made at first need. No request may be running."""
        self.forget_graphs()
        self.rollback.release()
        self.sampler.release()

    def _forward(self, plan: StepPlan, running: RunningBatch, all_hidden_states: bool) -> ForwardOutput:
        active_adapter = self.adapters.active_adapter(running.adapter[plan.rows])
        sampling = plan.rows[plan.sample_indices]
        hooks = bool(running.has_hook[sampling].any())
        needs = self.sampler.needs(sampling) if len(sampling) and not hooks else None
        key, recapture = None, False
        kinds = tuple(extension.input_kind(plan, running) for extension in self._extensions)
        if (shape := self._graph_shape(plan, all_hidden_states)) and InputKind.DYNAMIC not in kinds:
            shared = bool(plan.shared_prefixes)
            exact = GraphKey(shape, plan.mode, shared, active_adapter, needs, hooks, kinds, plan.verify_width)
            if self.graphs.is_worthwhile(exact):
                key, recapture = self._graph_key(exact)
                plan = pad(plan, key.shape)
        added = [extension.step_inputs(plan, running) for extension in compress(self._extensions, kinds)]
        if plan.drafts is not None:
            drafts = self._tokens.put_drafts(plan.drafts)
            self.agree_on(drafts)
            self._drafts_on_host = self.device.download(drafts) if hooks else None

        def work(inputs: StepInputs[Tensor], batch: ForwardBatch) -> ForwardOutput:
            self._builder.update(inputs.batch, self.verified, batch.images.rope_positions)
            if batch.verify:
                self.rollback.save(batch)
            with self.adapters.applied(active_adapter, inputs.adapters):
                forward = partial(self.model, self._tokens.input_ids(inputs), batch)
                for extension in self._extensions:
                    forward = partial(extension.around_forward, forward, batch)
                hidden = with_all_hidden_states(self.model, forward) if all_hidden_states else forward()
            logits = self._logits(hidden, inputs, active_adapter) if hooks or needs is not None else None
            if logits is None or needs is None or inputs.sampling is None:
                return ForwardOutput(hidden, logits, None, dict(batch.unsettled))
            sampling = self._at_true_positions(inputs.sampling, inputs)
            sampled = self._sample(logits, logits, sampling, needs, self._tokens.drafts(inputs))
            if sampled.accepted is not None:
                self.rollback.commit(batch.unsettled, sampled.accepted)
            return ForwardOutput(hidden, None, sampled, dict(batch.unsettled))

        def make_batch(staged: StepInputs[Tensor]) -> ForwardBatch:
            batch = self._batch(plan, running, staged, static)
            for inputs, tensors in zip(added, staged.extensions, strict=True):
                batch = inputs.add_to(batch, tensors)
            return batch

        replayed = key if key in self.graphs else None
        static = key is not None
        inputs = self._inputs(plan, running, active_adapter, needs, static)
        inputs = inputs._replace(extensions=tuple(extension.arrays for extension in added)) if added else inputs
        output = self.graphs.run(key, inputs, make_batch, work, recapture)
        if plan.drafts is not None:
            self.rollback.last = Verified(plan, output.unsettled, replayed)
        return output

    def _graph_shape(self, plan: StepPlan, all_hidden_states: bool) -> GraphShape | None:
        self.ran_with_hooks |= (hooked := self.model.has_user_hooks())  # A CUDA graph would skip them.
        if all_hidden_states or hooked or self.capture < plan.mode.capture:
            return None
        if not self.device.pads_graphs:
            return exact_decode_shape(len(plan.rows))
        return graph_shape(plan, self._context, self.max_graph_tokens)

    def _graph_key(self, key: GraphKey) -> tuple[GraphKey, bool]:
        """The graph to use for a step of this key, and whether it must be captured anew."""
        return self.graphs.or_larger(key), False

    def _inputs(
        self, plan: StepPlan, running: RunningBatch, active_adapter: int, needs: SamplingNeeds | None, static: bool
    ) -> StepInputs[Array]:
        table, width = running.table, plan.verify_width
        follows = followed_rows(plan.rows, plan.ahead) if width > 1 and self.verified else None
        batch = self._builder.inputs(plan, table, static, follows)
        ids = adapters = indices = drafts = sampling = None
        size = len(plan.rows) if static else len(plan.sample_indices)
        if active_adapter == MIXED:
            adapters = (
                self.adapters.adapter_indices(running.adapter[plan.rows]).repeat(plan.query_lens).astype(np.int32)
            )
        if plan.mode is ForwardMode.PREFILL:
            ids = self._tokens.prefill_ids(plan, table, batch.positions)
            indices = padded(batch.q_starts[plan.sample_indices + 1] - 1, size) if len(plan.sample_indices) else None
        elif plan.mode is ForwardMode.VERIFY:
            ids, indices, drafts = self._tokens.verification(plan)
        if needs is not None:
            positions = (batch.positions if indices is None else batch.positions[indices]) + 1
            if follows is not None:  # For every position that the device may arrive at.
                positions = (plan.num_computed[:, None] + np.arange(1, width + MAX_DRAFTS + 1)).ravel()
            sampling = self.sampler.inputs(padded(plan.rows[plan.sample_indices], size), positions, needs)
        return StepInputs(batch, ids, adapters, indices, drafts, sampling)

    def _at_true_positions(
        self, sampling: SamplingInputs[Tensor], inputs: StepInputs[Tensor]
    ) -> SamplingInputs[Tensor]:
        """For a step planned ahead: the sampling inputs of the positions at which the device has really arrived."""
        if self.verified is None or inputs.batch.advance is None or inputs.drafts is None:
            return sampling
        return self.verified.skip_accepted(sampling, inputs.batch.advance.follows, inputs.drafts.shape[1] + 1)

    def _batch(self, plan: StepPlan, running: RunningBatch, inputs: StepInputs[Tensor], static: bool) -> ForwardBatch:
        batch = self._builder.batch(plan, running.table, running.prompt_lens[plan.rows], inputs.batch, static)
        if inputs.adapters is not None:
            return replace(batch, adapters=inputs.adapters)
        if static or plan.mode is not ForwardMode.PREFILL or any(f.reads_every_token for f in self._extensions):
            return batch
        prompts = (running.requests.get(row) for row in plan.rows[plan.num_decodes :].tolist())
        return replace(batch, only_last_read=all(request and not len(request.output_positions) for request in prompts))

    def _logits(self, hidden: Tensor, inputs: StepInputs[Tensor], active_adapter: int) -> Tensor:
        hidden, adapters = hidden if hidden.dim() == 2 else hidden[:, -1], inputs.adapters
        if inputs.logits_indices is not None:
            hidden = hidden.index_select(0, inputs.logits_indices)
            adapters = None if adapters is None else adapters.index_select(0, inputs.logits_indices)
        with self.adapters.applied(active_adapter, adapters):
            return self.model.logits(hidden)

    def _sample(
        self,
        logits: Tensor,
        scores: Tensor,
        inputs: SamplingInputs[Tensor],
        needs: SamplingNeeds,
        drafts: Tensor | None = None,
    ) -> SamplerOutput:
        output = self.sampler.sample(logits, scores, inputs, needs, drafts)
        self.agree_on(*(tensor for tensor in output if tensor is not None))
        self.sampler.record(inputs.rows, output, needs)
        last = output.tokens
        if output.accepted is not None:
            if self.verified:
                self.verified.record(inputs.rows, output.tokens, output.accepted)
            last = last.gather(1, output.accepted[:, None].long() - 1)
        self._tokens.put_sampled(inputs.rows, last[:, 0])
        return output

    def agree_on(self, *tensors: Tensor) -> None:
        """Make `tensors` the same on all ranks that compute the same requests."""

    def _download(self, output: SamplerOutput, sampled: Array) -> Callable[[], StepOutput]:
        """`sampled` has a 1 for each request that gets its tokens, and a 0 for each that does not."""
        copies = [None if tensor is None else self.device.download(tensor) for tensor in output]

        def wait() -> StepOutput:
            tokens, accepted, *logprobs = (None if copy is None else copy().numpy()[: len(sampled)] for copy in copies)
            assert tokens is not None
            return StepOutput(tokens, sampled * (1 if accepted is None else accepted), *logprobs)

        return wait
