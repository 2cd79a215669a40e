"""Stands between the engine and a drafter: when to draft, and how many tokens."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from time import perf_counter
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch

from modeling.arrays import Array, upload
from modeling.devices import Device
from modeling.engine.extension import EngineExtension
from modeling.engine.request import Request
from modeling.engine.runner.cuda_graphs import CudaGraphs
from modeling.engine.scheduling.running_batch import RunningBatch
from modeling.engine.speculation.policy import DraftPolicy
from modeling.engine.speculation.verification import LastVerification
from modeling.engine.step import ForwardMode, StepPlan
from modeling.errors import ModelingError
from modeling.speculation import Drafter, DraftRequest, Drafts

PROBE_SHARE = 0.01
"""The share of the time that probes may take while no drafts are verified."""
FIRST_PAUSE, LONGEST_PAUSE = 8, 128
"""The fewest and the most plain steps between two probes."""

DraftAhead: TypeAlias = Callable[[Sequence[DraftRequest], Array], Drafts]
"""Drafts to follow a verification in flight, which will give request i from 1 to `pending[i]` more tokens."""


def guess_ahead(
    drafter: Drafter, verified: LastVerification, requests: Sequence[DraftRequest], pending: Array
) -> Drafts:
    """Draft ahead with any drafter: it guesses further, and the device skips the tokens that have come meanwhile."""
    longer = [
        request._replace(limit=request.limit and request.limit + count)
        for request, count in zip(requests, pending.tolist(), strict=True)
    ]
    counts, guesses = _checked(drafter, drafter.propose(longer), longer)
    counts, device = (counts - pending).clip(min=0), verified.tokens.device
    if not counts.any():
        return Drafts(counts, guesses[:, :0])
    skipped = verified.drafts_accepted[upload(np.array([request.key for request in requests]), device), None]
    indices = (skipped + torch.arange(1, counts.max() + 1, device=device)).clamp(max=guesses.shape[1] - 1)
    return Drafts(counts, upload(guesses, device).gather(1, indices))


def _checked(drafter: Drafter, drafts: Drafts, requests: Sequence[DraftRequest]) -> Drafts:
    counts = np.asarray(drafts.counts)
    limits = np.array([request.limit for request in requests])
    shape = drafts.tokens.shape
    fits = counts.shape == limits.shape and ((counts >= 0) & (counts <= limits)).all()
    if not fits or tuple(shape) != (len(requests), counts.max()):
        raise ModelingError(
            f"{type(drafter).__name__} proposed {counts.tolist()} tokens in an array of {list(shape)}, "
            f"for requests with the limits {limits.tolist()}."
        )
    return Drafts(counts.astype(np.int64), drafts.tokens)


class _Probe(NamedTuple):
    row: int
    serial: int
    position: int
    draft: Callable[[], torch.Tensor]
    steps: int
    """The plain steps since acceptance was last observed."""


class Speculator(EngineExtension):
    """Asks the drafter for each step's drafts. With `draft_tokens=None` their number adapts, down to none.

    Then steps overlap as they do without a drafter. Now and then it is probed: asked for one token, which is not
    verified, but compared with the one that comes. `agreed` makes a choice the same on all ranks, and
    `vocabulary` gives the number of ids that the model can read under every loaded adapter.
    """

    def __init__(
        self,
        drafter: Drafter,
        ahead: DraftAhead | None,
        draft_tokens: int | None,
        vocabulary: Callable[[], int],
        device: Device,
        agreed: Callable[[Any], Any],
    ) -> None:
        self.drafter = drafter
        self._ahead = ahead
        if draft_tokens and draft_tokens > drafter.max_drafts:
            raise ModelingError(f"draft_tokens is {draft_tokens}, but this drafter gives at most {drafter.max_drafts}.")
        self._fixed = draft_tokens
        self.overlaps = ahead is not None
        self._vocabulary, self._device, self._agreed = vocabulary, device, agreed
        self._policy = DraftPolicy(drafter.max_drafts)
        self._count, self._probe_due = self._next = draft_tokens or 0, False
        self._outcome: tuple[Array, Array] | None = None
        self._began, self._captures, self._last_mode = 0.0, 0, ForwardMode.PREFILL
        self._probe: _Probe | None = None
        self._plain_steps, self._pause = 0, FIRST_PAUSE
        self._backoff = 0
        """The least pause. It doubles with each wrong probe, since a network's take the device's time too."""

    @contextmanager
    def steady(self, count: int) -> Iterator[None]:
        """Unless `draft_tokens` is set, have up to `count` drafts in every step, whatever they cost."""
        before = self._fixed, self._next
        self._fixed = self._fixed or min(count, self.drafter.max_drafts)
        self._next = self._fixed, False
        try:
            yield
        finally:
            self._fixed, self._next = before

    def begin_step(self, running: RunningBatch, can_verify: Callable[[RunningBatch], bool]) -> bool:
        """Whether the step may have drafts."""
        self._began, self._captures = perf_counter(), CudaGraphs.captures
        self._count, self._probe_due = self._next
        if self._count and not can_verify(running):
            self._count, self._probe_due = 0, False
        return self._count > 0

    def look_ahead(self, running: RunningBatch) -> None:
        """Decide on the next step while the device is busy with this one."""
        if self._fixed is None:
            if self._outcome:
                self._policy.record_acceptance(*self._outcome)
            choice = (
                self._policy.choose(int(running.is_decoding.sum())),
                self._plain_steps >= max(self._pause, self._backoff),
            )
            self._next, self._outcome = self._agreed(choice), None

    def propose(self, running: RunningBatch, rows: Array, limits: Array, pending: Array | None = None) -> Drafts | None:
        """Drafts for a decode step, in which request i has room for `limits[i]`. For `pending` see `DraftAhead`."""
        if min(limits.max(), self._count) < 1:
            return None
        drafts = self._choose_drafts(running, rows, limits, pending)
        if drafts.counts.any():
            return drafts
        if pending is None:
            self.verified(drafts.counts, drafts.counts)
        return None

    def verified(self, num_drafts: Array, accepted: Array) -> None:
        self._outcome, self._plain_steps = (num_drafts, accepted), 0

    def end_step(self, plan: StepPlan, running: RunningBatch) -> None:
        if self._fixed is not None:
            return
        seconds, mode = perf_counter() - self._began, plan.mode
        if self._count and mode is ForwardMode.DECODE:  # It could not overlap, so its time tells of neither kind.
            mode = ForwardMode.PREFILL
        if mode is self._last_mode is not ForwardMode.PREFILL and self._captures == CudaGraphs.captures:
            self._policy.record_time(len(plan.rows), self._count_of(plan), seconds)
        self._last_mode = mode
        self._judge_probe(running)
        if mode is ForwardMode.DECODE:
            self._plain_steps += 1
            row = int(plan.rows[0])
            if (
                self._probe_due
                and not self._next[0]
                and running.is_decoding[row]
                and running.host_lens[row] < running.max_lens[row] - 1
            ):
                self._start_probe(running, row, seconds)

    def release(self, row: int, request: Request) -> None:
        self.drafter.release(row, request.output)

    def reset(self) -> None:
        self._probe, self._last_mode = None, ForwardMode.PREFILL
        self.drafter.reset()

    def _choose_drafts(self, running: RunningBatch, rows: Array, limits: Array, pending: Array | None) -> Drafts:
        return self._ask(running, rows, np.minimum(limits, self._count), pending)

    def _count_of(self, plan: StepPlan) -> int:
        """The number of drafts under which the policy knows the time of this step."""
        return plan.verify_width - 1

    def _ask(self, running: RunningBatch, rows: Array, limits: Array, pending: Array | None = None) -> Drafts:
        columns = zip(rows.tolist(), limits.tolist(), running.max_lens[rows].tolist(), strict=True)
        requests = [DraftRequest(row, running.tokens(row), *bounds) for row, *bounds in columns]
        if self._ahead and pending is not None:
            counts, tokens = self._ahead(requests, pending)
        else:
            counts, tokens = _checked(self.drafter, self.drafter.propose(requests), requests)
        return Drafts(counts, tokens.clip(0, self._vocabulary() - 1))

    def _start_probe(self, running: RunningBatch, row: int, step_seconds: float) -> None:
        began = perf_counter()
        counts, tokens = self._ask(running, np.array([row]), np.ones(1, np.int64))
        if counts[0]:
            draft = self._device.download(torch.as_tensor(tokens))
            self._probe = _Probe(row, int(running.serial[row]), int(running.host_lens[row]), draft, self._plain_steps)
        else:
            self._policy.record_acceptance(counts, counts, self._plain_steps)
        self._plain_steps, self._next = 0, (self._next[0], False)
        pause = int((perf_counter() - began) / (PROBE_SHARE * max(step_seconds, 1e-6)))
        self._pause = min(pause, 2 * self._pause + 2, LONGEST_PAUSE)  # One slow probe may have been a hiccup.

    def _judge_probe(self, running: RunningBatch) -> None:
        if (probe := self._probe) and running.host_lens[probe.row] > probe.position:
            if running.serial[probe.row] == probe.serial:
                right = int(running.tokens(probe.row)[probe.position] == probe.draft().item())
                self._policy.record_acceptance(np.ones(1, np.int64), np.array([right]), probe.steps)
                self._backoff = 0 if right else min(max(2 * self._backoff, 2 * FIRST_PAUSE), LONGEST_PAUSE)
            self._probe = None
