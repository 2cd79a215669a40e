"""Continuous batching: which tokens each step computes, and what its output does to the requests."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import numpy as np

from modeling.arrays import Array, ceil_div
from modeling.attention.batch import SharedPrefixes
from modeling.cache.manager import CacheManager, Match
from modeling.cache.shared_prefixes import group_by_prefix
from modeling.engine.feature import Feature
from modeling.engine.request import Job, Request
from modeling.engine.scheduling.running_batch import FAILED, RunningBatch
from modeling.engine.scheduling.snapshot_planner import LOOKAHEAD, SnapshotPlanner
from modeling.engine.speculation.speculator import Speculator
from modeling.engine.step import StepOutput, StepPlan
from modeling.errors import ModelingError


def not_finite() -> ModelingError:
    return ModelingError(
        "The model's logits are not finite (NaN or infinity). "
        "Check its weights; if it runs in float16, try bfloat16 or float32."
    )


@dataclass
class Stats:
    """Counts of the user's work since loading."""

    requests: int = 0
    computed_tokens: int = 0
    """Tokens that went through the model, drafts included."""
    reused_tokens: int = 0
    """Prompt tokens that did not, because the prefix cache or another request had them."""
    generated_tokens: int = 0
    steps: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    """Drafts that became output."""
    computed_images: int = 0
    """Images that went through the vision tower. Where a family cuts them into tiles or crops, each of those counts."""


class DeviceRows(Protocol):
    """What the device keeps for each row, as far as the scheduler must tell it."""

    def admit(self, row: int, request: Request) -> None: ...

    def roll_back(self, kept: Array, running: RunningBatch) -> None:
        """Make it as if request i of the step that just verified drafts had computed only `kept[i]` tokens."""


class Scheduler:
    """Every step advances all decoding requests, and fills what is left of `chunk_tokens` with prefill, oldest first.

    When the KV pool is full the newest request is preempted, and later resumes from whatever is still cached. For each
    step the engine calls `schedule`, `launched` and `commit`.
    """

    def __init__(
        self,
        cache: CacheManager,
        chunk_tokens: int,
        prefix_cache: bool,
        stats: Stats,
        device_rows: DeviceRows,
        features: Sequence[Feature],
        speculator: Speculator | None,
    ) -> None:
        self.cache = cache
        self.running = RunningBatch(cache.table)
        self.waiting: deque[Request] = deque()
        self._chunk_tokens = chunk_tokens
        self._prefix_cache = prefix_cache
        self._stats = stats
        self._device_rows = device_rows
        self._features = features
        self._speculator = speculator
        self._newest: StepPlan | None = None
        self._prefilling: list[int] = []
        self._snapshots = SnapshotPlanner(cache.page_size, cache.snapshots.safe, self._atomic_span)
        self._decoders: tuple[bytes, Array, SharedPrefixes | None] | None = None

    def schedule(self, in_flight: bool) -> StepPlan | None:
        """The next step, or None if there is nothing to do until a commit or a `resume`. It reserves the KV cache."""
        running, may_admit = self.running, True
        while True:
            decoders, shared = self._decoding_rows()
            if self.cache.grow(decoders, running.length[decoders]):
                chunks = self._prefill(len(decoders), may_admit)
                if chunks or len(decoders):
                    break
            if in_flight or not running.requests:
                return None
            paused = [row for row, request in running.requests.items() if request.paused_logits is not None]
            if len(paused) == len(running.requests) and not self.waiting:
                return None
            self._preempt(paused[-1] if paused else None)
            may_admit = bool(paused) or not running.requests

        prompts, first = np.array(chunks, np.int64).reshape(-1, 2).T
        chosen, first = np.concatenate([decoders, prompts]), np.concatenate([running.computed[decoders], first])
        running.computed[decoders] += 1
        ends = running.computed[chosen]
        sampling = np.flatnonzero((ends == running.length[chosen]) & (ends < running.limit[chosen]))
        plan = StepPlan(chosen, running.serial[chosen], first, ends - first, len(decoders), sampling)
        if not chunks:
            plan = (not in_flight and self._with_drafts(plan)) or plan._replace(shared=shared)
        running.length[chosen[sampling]] += 1
        running.decoding[chosen[sampling]] = True
        self._stats.steps += 1
        self._stats.computed_tokens += int(plan.counts.sum())
        return plan

    def schedule_ahead(self, last: StepPlan) -> StepPlan | None:
        """A verification to follow `last`, one that is in flight. None if the next step depends on its outcome."""
        running = self.running
        live = running.serial[last.rows] == last.serials
        rows, pending = last.rows[live], last.counts[live]
        if not (self._speculator and len(rows) == len(running.requests) > 0) or self.waiting:
            return None
        longest = running.known[rows] + pending
        if (limits := np.minimum(running.limit[rows] - longest, self._chunk_tokens // len(rows)) - 1).min() < 0:
            return None
        drafts = self._speculator.propose(running, rows, limits, pending)
        if not drafts or not self.cache.grow(rows, longest + drafts.counts):
            return None
        plan = StepPlan(
            rows, running.serial[rows], running.known[rows], drafts.counts + 1, len(rows), np.arange(len(rows))
        )
        self._stats.steps += 1
        self._stats.computed_tokens += int(plan.counts.sum())
        return plan._replace(width=drafts.tokens.shape[1] + 1, drafts=drafts.tokens, ahead=True)

    def launched(self, plan: StepPlan) -> None:
        """Cache work that must follow the step in the device's queue, and so cannot wait for its output."""
        self._newest, ends = plan, plan.first + (plan.counts if plan.drafts is None else 1)
        self.cache.settle(plan.rows, ends)
        for row, end in zip(plan.rows[plan.decoding :].tolist(), ends[plan.decoding :].tolist(), strict=True):
            if point := self._snapshots.reached(self.running.requests[row], end):
                self.cache.snapshot(row, end, point.wanted)

    def can_run_ahead(self, plan: StepPlan) -> bool:
        """Whether to try to schedule the next step before this one is committed."""
        if plan.width > 1:
            return bool(self._speculator and self._speculator.overlaps)
        sampling = plan.rows[plan.sampling]
        return bool(len(sampling)) and not self.running.has_processor[sampling].any()

    def commit(self, plan: StepPlan, output: StepOutput) -> None:
        """Record a step's outcome: append accepted tokens, cut every kind of state to them, and finish requests."""
        running, current = self.running, self.running.serial[plan.rows] == plan.serials
        rows, live = plan.rows[plan.sampling], current[plan.sampling]
        taken, finished = running.append(rows, output._replace(accepted=output.accepted * live))
        self._stats.generated_tokens += int(taken.sum())
        if len(paused := rows[live & (taken == 0)]):
            running.decoding[paused], running.length[paused] = False, running.known[paused]
        if plan.width > 1 and live.any():
            self._keep_accepted(plan, rows[live], plan.counts[live] - 1, output.accepted[live] - 1, taken[live])
        for place in range(plan.decoding, len(plan.rows)):
            row = int(plan.rows[place])
            if current[place] and not (request := running.requests[row]).max_new_tokens:
                end = plan.first[place] + plan.counts[place]
                request.read = max(request.read, int(request.wanted.searchsorted(end)))
                if end == running.limit[row]:
                    finished[row] = "length"
        for row, reason in finished.items():
            self._finish(row, reason)
        if self._features:  # One may have lowered a row's limit. The request is then prefilled anew.
            for row in rows[live & (running.known[rows] == running.limit[rows])].tolist():
                if row not in finished:
                    self._preempt(row)

    def resume(self, job: Job) -> StepPlan:
        """A step that computes nothing, and samples for the paused requests of `job`. Preempted ones are queued."""
        running = self.running
        placed = {request: row for row, request in running.requests.items()}
        paused = [request for request in job.requests if request.paused_logits is not None]
        for request in paused:
            if request not in placed:
                request.paused_logits = None
                self.waiting.append(request)
        rows = np.array([placed[request] for request in paused if request in placed], np.int64)
        running.length[rows] += 1
        running.decoding[rows] = True
        return StepPlan(rows, running.serial[rows], running.computed[rows], 0 * rows, len(rows), np.arange(len(rows)))

    def abort(self, jobs: list[Job]) -> None:
        """Drop the requests of `jobs`. No step may be in flight."""
        for row in [row for row, request in self.running.requests.items() if request.job in jobs]:
            self._release(row)
        self.waiting = deque(request for request in self.waiting if request.job not in jobs)

    def _keep_accepted(self, plan: StepPlan, rows: Array, offered: Array, correct: Array, taken: Array) -> None:
        running = self.running
        self._stats.drafted_tokens += int(offered.sum())
        self._stats.accepted_tokens += int(np.minimum(taken, correct).clip(min=0).sum())
        if self._speculator:
            self._speculator.verified(offered, correct)
        self._device_rows.roll_back(taken, running)
        running.computed[rows], running.length[rows] = running.known[rows] - 1, running.known[rows]
        if plan is self._newest:  # Otherwise the step after it is using the spare pages.
            self.cache.truncate(rows, running.computed[rows])

    def _finish(self, row: int, reason: str) -> None:
        if reason in ("eos", "stop"):  # A step queued ahead may have computed the last token, which nobody asked for.
            self._stats.computed_tokens -= int(self.running.computed[row] == self.running.known[row])
        request = self._release(row)
        assert request.job
        if reason == FAILED:  # First, since the job's own thread may be looking.
            request.job.error = not_finite()
        request.finish_reason = reason
        request.job.unfinished -= 1

    def _release(self, row: int) -> Request:
        """Take a request off its row. What it has computed stays in the prefix cache."""
        computed = int(self.running.computed[row])
        if computed <= self.running.known[row]:
            self._publish(row, computed)
            if self.running.decoding[row]:
                self.cache.snapshot(row, computed, wanted=False)
        if row in self._prefilling:
            self._prefilling.remove(row)
        request, self._decoders = self.running.leave(row), None
        self._snapshots.forget(request)
        for feature in self._features:
            feature.release(row, request)
        self.cache.close(row)
        return request

    def _publish(self, row: int, length: int) -> None:
        self.cache.publish(row, min(length, int(self.running.prompt[row])) if self.cache.layout.approximate else length)

    def _decoding_rows(self) -> tuple[Array, SharedPrefixes | None]:
        ready = self.running.decoding & (self.running.length < self.running.limit)
        if self._decoders is None or self._decoders[0] != ready.tobytes():
            rows = np.flatnonzero(ready)
            self._decoders = (ready.tobytes(), *group_by_prefix(self.cache.table, rows, self.running.computed[rows]))
        return self._decoders[1:]

    def _with_drafts(self, plan: StepPlan) -> StepPlan | None:
        """The decode step `plan` with drafts, if there are any and they fit without a preemption."""
        running, rows = self.running, plan.rows
        if not self._speculator or running.has_processor[rows].any():
            return None
        limits = np.minimum(running.limit[rows] - running.length[rows], self._chunk_tokens // len(rows)) - 1
        drafts = self._speculator.propose(running, rows, limits)
        if not drafts or not self.cache.grow(rows, running.length[rows] + drafts.counts):
            return None
        running.computed[rows] += drafts.counts
        return plan._replace(counts=drafts.counts + 1, width=drafts.tokens.shape[1] + 1, drafts=drafts.tokens)

    def _preempt(self, row: int | None = None) -> None:
        """Preempt the request on `row`, or the newest. A paused one joins the queue when it is resumed."""
        request = self._release(next(reversed(self.running.requests)) if row is None else row)
        if request.paused_logits is None:
            self.waiting.appendleft(request)
        self._stats.preemptions += 1

    def _prefill(self, decoders: int, may_admit: bool) -> list[tuple[int, int]]:
        """Chunked prefill. Returns the row and first position of each chunk."""
        budget = max(self._chunk_tokens - decoders, (self._chunk_tokens + 1) // 2)
        chunks, pending = [], deque(self._prefilling)
        deferred: list[Request] = []
        while budget > 0:
            row = pending.popleft() if pending else self._admit_next(deferred) if may_admit else None
            if row is None:
                break
            first = int(self.running.computed[row])
            if count := self._reserve_chunk(row, first, budget):
                chunks.append((row, first))
                budget -= count
        self.waiting.extendleft(reversed(deferred))
        return chunks

    def _reserve_chunk(self, row: int, first: int, budget: int) -> int:
        """Reserve pages for a chunk of prefill, and return its length.

        They are published at once, so that requests of this very step can share them.
        """
        length = int(self.running.length[row])
        latest_end = first + budget
        if self.cache.layout.approximate:  # Results depend on the steps, so a preempted request repeats its own.
            prompt, page = int(self.running.prompt[row]), self.cache.page_size
            latest_end = min(ceil_div(latest_end, page) * page, prompt) if first < prompt else first + 1
        end = min(self._snapshots.next_point(self.running.requests[row]) or length, latest_end, self.cache.reach(row))
        if block := self._atomic_span(
            self.running.requests[row], end
        ):  # One that starts the chunk may exceed the budget.
            end = block[1] if block[0] == first and block[1] <= self.cache.reach(row) else block[0]
        if end <= first:
            return 0
        self.cache.grow(np.array([row]), np.array([end]))
        self._publish(row, end)
        self.running.computed[row] = end
        if end == length:
            self._prefilling.remove(row)
        return end - first

    def _atomic_span(self, request: Request, length: int) -> tuple[int, int] | None:
        """The tokens, if there are any, that must be computed together and that a chunk of `length` would cut."""
        return next(filter(None, (feature.atomic_span(request, length) for feature in self._features)), None)

    def _cache_salt(self, request: Request) -> Hashable:
        return reduce(lambda salt, feature: feature.cache_salt(request, salt), self._features, request.cache_salt)

    def _admit_next(self, deferred: list[Request]) -> int | None:
        """Give a row to the first waiting request that need not wait for another's snapshot."""
        while self.waiting and len(deferred) < LOOKAHEAD and len(self.running.requests) < self.cache.layout.requests:
            request = self.waiting[0]
            given = request.prompt_length if self.cache.layout.approximate else None
            salt = self._cache_salt(request)
            match = self.cache.match(salt, request.reusable[:given])
            while block := self._atomic_span(request, match.length):
                match = self.cache.match(salt, request.reusable[: block[0]])
            if not self._snapshots.worth_waiting(request, match):
                return self._admit(request, match)
            deferred.append(self.waiting.popleft())
        return None

    def _admit(self, request: Request, match: Match) -> int | None:
        limit = request.prompt_length + request.max_new_tokens
        sharing = self._prefix_cache or request.has_siblings
        row = self.cache.open(self._cache_salt(request), request.tokens, limit, match, sharing, request.keys)
        if row is None:
            return None
        prompts = np.array([*self._prefilling, row])
        self.running.length[row] = len(request.tokens)
        spare = int(self.running.decoding.sum())
        fits = not self.running.requests or self.cache.could_hold(prompts, self.running.length[prompts], spare)
        fits = fits and all(feature.can_admit(request) for feature in self._features)
        if fits and self.cache.recurrent and sharing:
            fits = self._snapshots.promise(request, match, self.waiting)
        if not fits:
            self.cache.close(row)
            return None
        self.waiting.popleft()
        self.running.enter(row, request, match.length)
        for feature in self._features:
            feature.admit(row, request, self.running)
        self._prefilling.append(row)
        self.cache.restore(row, match)
        if not request.started:
            request.started = True
            self._stats.requests += 1
            self._stats.reused_tokens += match.length
        self._device_rows.admit(row, request)
        return row
