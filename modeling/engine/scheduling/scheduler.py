"""Continuous batching: which tokens each step computes, and what its output does to the requests."""

from collections import deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Protocol

import numpy as np
from torch import Tensor

from modeling.arrays import Array, ceil_div
from modeling.attention.batch import SharedPrefixes
from modeling.cache.manager import CacheManager, Match
from modeling.cache.shared_prefixes import group_by_prefix
from modeling.engine.extension import EngineExtension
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
    verifications: int = 0
    """Times that a step verified a request's drafts."""

    @property
    def tokens_per_verification(self) -> float | None:
        """The tokens that a request gains in a step with drafts: the accepted ones and one more. None before any."""
        return 1 + self.accepted_tokens / self.verifications if self.verifications else None


class DeviceRows(Protocol):
    """What the device keeps for each row, as far as the scheduler must tell it."""

    def admit(self, row: int, request: Request) -> None: ...

    def roll_back(self, kept: Array, running: RunningBatch) -> None:
        """Make it as if request i of the step that just verified drafts had computed only `kept[i]` tokens."""

    @property
    def commits_on_device(self) -> bool:
        """Whether recurrent state moves past all accepted drafts, whatever is kept."""


class Scheduler:
    """Every step advances all decoding requests, and fills what is left of `chunk_tokens` with prefill, oldest first.

    When the KV pool is full the newest request is preempted, and later resumes from whatever is still cached. For each
    step the engine calls `schedule`, `launched` and `commit`. A request is paused while it waits for its caller to
    choose its token. A snapshot is a copy of recurrent state for the prefix cache.
    """

    def __init__(
        self,
        cache: CacheManager,
        chunk_tokens: int,
        prefix_cache: bool,
        stats: Stats,
        device_rows: DeviceRows,
        extensions: Sequence[EngineExtension],
        speculator: Speculator | None,
    ) -> None:
        self.cache = cache
        self.running = RunningBatch(cache.table)
        self.waiting: deque[Request] = deque()
        self._chunk_tokens = chunk_tokens
        self._prefix_cache = prefix_cache
        self._stats = stats
        self._device_rows = device_rows
        self._extensions = extensions
        self._speculator = speculator
        self._newest: StepPlan | None = None
        self._prefilling: list[int] = []
        self._snapshots = SnapshotPlanner(cache.page_size, cache.snapshots.num_protected, self._atomic_span)
        self._decode_cache: tuple[bytes, Array, SharedPrefixes | None] | None = None

    def schedule(self, in_flight: bool) -> StepPlan | None:
        """The next step, or None if there is nothing to do until a commit or a `resume`. It reserves the KV cache."""
        running, may_admit = self.running, True
        self._borrow_pages()
        while True:
            decode_rows, shared = self._decoding_rows()
            if self.cache.allocate_slots(decode_rows, running.seq_lens[decode_rows]):
                chunks = self._prefill(len(decode_rows), may_admit)
                if chunks or len(decode_rows):
                    break
            if in_flight or not running.requests:
                return None
            paused = [row for row, request in running.requests.items() if request.paused]
            if len(paused) == len(running.requests) and not self.waiting:
                return None
            self._preempt(paused[-1] if paused else None)
            may_admit = bool(paused) or not running.requests

        prefill_rows, num_computed = np.array(chunks, np.int64).reshape(-1, 2).T
        rows = np.concatenate([decode_rows, prefill_rows])
        num_computed = np.concatenate([running.num_computed[decode_rows], num_computed])
        running.num_computed[decode_rows] += 1
        ends = running.num_computed[rows]
        sampling = np.flatnonzero((ends == running.seq_lens[rows]) & (ends < running.max_lens[rows]))
        plan = StepPlan(rows, running.serial[rows], num_computed, ends - num_computed, len(decode_rows), sampling)
        if not chunks:
            plan = (not in_flight and self._with_drafts(plan)) or plan._replace(shared_prefixes=shared)
        running.seq_lens[rows[sampling]] += 1
        running.is_decoding[rows[sampling]] = True
        self._stats.steps += 1
        self._stats.computed_tokens += int(plan.query_lens.sum())
        return plan

    def schedule_ahead(self, last: StepPlan) -> StepPlan | None:
        """A verification to follow `last`, one that is in flight. None if the next step depends on its outcome."""
        running = self.running
        alive = running.serial[last.rows] == last.serials
        rows, pending = last.rows[alive], last.query_lens[alive]
        if not (self._speculator and len(rows) == len(running.requests) > 0) or self.waiting:
            return None
        longest = running.host_lens[rows] + pending
        if (limits := np.minimum(running.max_lens[rows] - longest, self._chunk_tokens // len(rows)) - 1).min() < 0:
            return None
        drafts = self._speculator.propose(running, rows, limits, pending)
        if not drafts or not self.cache.allocate_slots(rows, longest + drafts.counts):
            return None
        plan = StepPlan(
            rows, running.serial[rows], running.host_lens[rows], drafts.counts + 1, len(rows), np.arange(len(rows))
        )
        self._stats.steps += 1
        self._stats.computed_tokens += int(plan.query_lens.sum())
        return plan._replace(verify_width=drafts.tokens.shape[1] + 1, drafts=drafts.tokens, ahead=True)

    def launched(self, plan: StepPlan) -> None:
        """Cache work that must follow the step in the device's queue, and so cannot wait for its output."""
        self._newest, ends = plan, plan.num_computed + (plan.query_lens if plan.drafts is None else 1)
        self.cache.free_unneeded_pages(plan.rows, ends)
        prefills = slice(plan.num_decodes if self.cache.recurrent else len(ends), None)
        for row, end in zip(plan.rows[prefills].tolist(), ends[prefills].tolist(), strict=True):
            if point := self._snapshots.reached(self.running.requests[row], end):
                self.cache.snapshot(row, end, point.at_branch)

    def can_run_ahead(self, plan: StepPlan) -> bool:
        """Whether to try to schedule the next step before this one is committed."""
        if plan.verify_width > 1:
            return bool(self._speculator and self._speculator.overlaps)
        sampling = plan.rows[plan.sample_indices]
        return bool(len(sampling)) and not self.running.pauses[sampling].any()

    def commit(self, plan: StepPlan, output: StepOutput) -> None:
        """Record a step's outcome: append accepted tokens, cut every kind of state to them, and finish requests."""
        running, current = self.running, self.running.serial[plan.rows] == plan.serials
        rows, alive = plan.rows[plan.sample_indices], current[plan.sample_indices]
        num_appended, finished = running.append(rows, output._replace(accepted=output.accepted * alive))
        self._stats.generated_tokens += int(num_appended.sum())
        if len(paused := rows[alive & (num_appended == 0)]):
            running.is_decoding[paused], running.seq_lens[paused] = False, running.host_lens[paused]
        if plan.verify_width > 1 and alive.any():
            self._keep_accepted(
                plan, rows[alive], plan.query_lens[alive] - 1, output.accepted[alive] - 1, num_appended[alive]
            )
        prefills = np.flatnonzero(current[plan.num_decodes :]) + plan.num_decodes
        ends = (plan.num_computed + plan.query_lens)[prefills]
        for row, end in zip(plan.rows[prefills].tolist(), ends.tolist(), strict=True):
            if not (request := running.requests[row]).max_new_tokens:
                done = int(request.output_positions.searchsorted(end))
                request.num_outputs_done = max(request.num_outputs_done, done)
                if end == request.prompt_length:
                    finished[row] = "length"
        for row, reason in finished.items():
            self._finish(row, reason)
        if self._extensions:  # One may have lowered a row's limit. The request is then prefilled anew.
            for row in rows[alive & (running.host_lens[rows] == running.max_lens[rows])].tolist():
                if row not in finished:
                    self._preempt(row)

    def resume(self, job: Job, length: int, tokens: Tensor) -> tuple[StepPlan, Array]:
        """A step that computes nothing, for the requests that `Engine.resume` gives tokens; and their indices in `job`.

        One that was preempted meanwhile is not in that step. It gets its token here, which waits for the device.
        """
        running = self.running
        placed = {request: row for row, request in running.requests.items()}
        lengths = (running.host_lens - running.prompt_lens).tolist()
        paused = [
            request
            for request in job.requests
            if request.paused and (lengths[placed[request]] if request in placed else len(request.output)) == length
        ]
        for request in paused:
            request.paused = False
            if request not in placed:
                request.tokens = np.append(request.tokens, np.int32(tokens[request.index].item()))
                self._stats.generated_tokens += 1
                if reason := request.check_finished(request.output):
                    self._report_finished(request, reason)
                else:
                    self.waiting.append(request)
        pairs = [(placed[request], request.index) for request in paused if request in placed]
        rows, indices = np.array(pairs, np.int64).reshape(-1, 2).T
        running.seq_lens[rows] += 1
        running.is_decoding[rows] = True
        serials, computed = running.serial[rows], running.num_computed[rows]
        return StepPlan(rows, serials, computed, 0 * rows, len(rows), np.arange(len(rows))), indices

    def abort(self, jobs: list[Job]) -> None:
        """Drop the requests of `jobs`. No step may be in flight."""
        for row in [row for row, request in self.running.requests.items() if request.job in jobs]:
            self._release(row)
        self.waiting = deque(request for request in self.waiting if request.job not in jobs)

    def _borrow_pages(self) -> None:
        """Not beside a call that gets logits or hidden states, since its results may need that memory."""
        running, prompt = self.running, len(self.waiting[0].tokens) if self.waiting else 0
        prefill = max(prompt, self._chunk_tokens) if prompt or self._prefilling else 0
        if running.requests and self.cache.is_short_of(prefill + 2 * len(running.requests) * self.cache.page_size):
            jobs = {request.job for request in (*running.requests.values(), *islice(self.waiting, 1))}
            if not any(job and (job.on_logits or job.on_hidden_states) for job in jobs):
                self.cache.borrow()

    def _keep_accepted(
        self, plan: StepPlan, rows: Array, num_drafts: Array, correct: Array, num_appended: Array
    ) -> None:
        running = self.running
        self._stats.verifications += int(np.count_nonzero(num_drafts))
        self._stats.drafted_tokens += int(num_drafts.sum())
        self._stats.accepted_tokens += int(np.minimum(num_appended, correct).clip(min=0).sum())
        if self._speculator:
            self._speculator.verified(num_drafts, correct)
        self._device_rows.roll_back(num_appended, running)
        if self._device_rows.commits_on_device:
            running.state_ahead[rows] = (num_appended <= correct) | (plan is not self._newest)
        running.num_computed[rows], running.seq_lens[rows] = running.host_lens[rows] - 1, running.host_lens[rows]
        if plan is self._newest:  # Otherwise the step after it is using the spare pages.
            self.cache.truncate(rows, running.num_computed[rows])

    def _finish(self, row: int, reason: str) -> None:
        if reason in ("eos", "stop"):  # A step queued ahead may have computed the last token, which nobody asked for.
            self._stats.computed_tokens -= int(self.running.num_computed[row] == self.running.host_lens[row])
        self._report_finished(self._release(row), reason)

    def _report_finished(self, request: Request, reason: str) -> None:
        assert request.job
        if reason == FAILED:  # First, since the job's own thread may be looking.
            request.job.error = not_finite()
        request.finish_reason = reason
        request.job.unfinished -= 1

    def _release(self, row: int) -> Request:
        """Take a request off its row. What it has computed stays in the prefix cache."""
        computed = self.running.num_computed.item(row)
        if computed <= self.running.host_lens.item(row):
            self._cache_full_pages(row, computed)
            if self.running.is_decoding[row] and not self.running.state_ahead[row]:
                self.cache.snapshot(row, computed, at_branch=False)
        if row in self._prefilling:
            self._prefilling.remove(row)
        request, self._decode_cache = self.running.remove_request(row), None
        self._snapshots.forget(request)
        for extension in self._extensions:
            extension.release(row, request)
        self.cache.close(row)
        return request

    def _cache_full_pages(self, row: int, length: int) -> None:
        self.cache.cache_full_pages(
            row, min(length, int(self.running.prompt_lens[row])) if self.cache.layout.depends_on_chunking else length
        )

    def _decoding_rows(self) -> tuple[Array, SharedPrefixes | None]:
        ready = self.running.is_decoding & (self.running.seq_lens < self.running.max_lens)
        if self._decode_cache is None or self._decode_cache[0] != ready.tobytes():
            rows = np.flatnonzero(ready)
            lengths = self.cache.lasting_lens(rows, self.running.num_computed[rows])
            self._decode_cache = (ready.tobytes(), *group_by_prefix(self.cache.table, rows, lengths))
        return self._decode_cache[1:]

    def _with_drafts(self, plan: StepPlan) -> StepPlan | None:
        """The decode step `plan` with drafts, if there are any and they fit without a preemption."""
        running, rows = self.running, plan.rows
        if not self._speculator or running.pauses[rows].any():
            return None
        limits = np.minimum(running.max_lens[rows] - running.seq_lens[rows], self._chunk_tokens // len(rows)) - 1
        drafts = self._speculator.propose(running, rows, limits)
        if not drafts or not self.cache.allocate_slots(rows, running.seq_lens[rows] + drafts.counts):
            return None
        running.num_computed[rows] += drafts.counts
        return plan._replace(
            query_lens=drafts.counts + 1, verify_width=drafts.tokens.shape[1] + 1, drafts=drafts.tokens
        )

    def _preempt(self, row: int | None = None) -> None:
        """Preempt the request on `row`, or the newest. A paused one joins the queue when it is resumed."""
        request = self._release(next(reversed(self.running.requests)) if row is None else row)
        if not request.paused:
            self.waiting.appendleft(request)
        self._stats.preemptions += 1

    def _prefill(self, num_decodes: int, may_admit: bool) -> list[tuple[int, int]]:
        """Chunked prefill. Returns the row and first position of each chunk."""
        budget = max(self._chunk_tokens - num_decodes, (self._chunk_tokens + 1) // 2)
        chunks, pending = [], deque(self._prefilling)
        deferred: list[Request] = []
        while budget > 0:
            row = pending.popleft() if pending else self._admit_next(deferred) if may_admit else None
            if row is None:
                break
            start = self.running.num_computed.item(row)
            if count := self._reserve_chunk(row, start, budget):
                chunks.append((row, start))
                budget -= count
        self.waiting.extendleft(reversed(deferred))
        return chunks

    def _reserve_chunk(self, row: int, start: int, budget: int) -> int:
        """Reserve pages for a chunk of prefill, and return its length.

        They enter the prefix cache at once, so that requests of this very step can share them.
        """
        length = self.running.seq_lens.item(row)
        latest_end = self.cache.chunk_end(row, start + budget)
        if self.cache.layout.depends_on_chunking:  # A preempted request must repeat its own steps.
            prompt, page = int(self.running.prompt_lens[row]), self.cache.page_size
            latest_end = min(ceil_div(latest_end, page) * page, prompt) if start < prompt else start + 1
        end = min(
            self._snapshots.next_point(self.running.requests[row]) or length,
            latest_end,
            self.cache.max_allocatable_len(row),
        )
        if span := self._atomic_span(self.running.requests[row], end):  # At its start, it may exceed the budget.
            end = span[1] if span[0] == start and span[1] <= self.cache.max_allocatable_len(row) else span[0]
        if end <= start:
            return 0
        self.cache.grow(row, end)
        self._cache_full_pages(row, end)
        self.running.num_computed[row] = end
        if end == length:
            self._prefilling.remove(row)
        return end - start

    def _atomic_span(self, request: Request, length: int) -> tuple[int, int] | None:
        """The tokens, if there are any, that must be computed together and that a chunk of `length` would cut."""
        for extension in self._extensions:
            if span := extension.atomic_span(request, length):
                return span
        return None

    def _admit_next(self, deferred: list[Request]) -> int | None:
        """Give a row to the first waiting request that need not wait for another's snapshot."""
        layout = self.cache.layout
        while self.waiting and len(deferred) < LOOKAHEAD and len(self.running.requests) < layout.requests:
            request = self.waiting[0]
            keys, salt = request.reusable_keys, request.cache_salt
            if layout.depends_on_chunking:
                keys = keys[: request.prompt_length]
            elif layout.eviction:
                keys = keys[: self.cache.shareable_len(request.span)]
            for extension in self._extensions:
                salt = extension.cache_salt(request, salt)
            match = self.cache.match(salt, keys)
            while atomic := self._atomic_span(request, match.length):
                match = self.cache.match(salt, keys[: atomic[0]])
            if not self._snapshots.should_wait_for_snapshot(request, match):
                return self._admit(request, salt, match)
            deferred.append(self.waiting.popleft())
        return None

    def _admit(self, request: Request, salt: Hashable, match: Match) -> int | None:
        limit, sharing = request.prompt_length + request.max_new_tokens, self._prefix_cache or request.has_siblings
        span = request.span if self.cache.layout.eviction else None
        row = self.cache.open(salt, request.tokens, limit, match, sharing, request.cache_keys, span)
        if row is None:
            return None
        lengths = {other: self.running.seq_lens.item(other) for other in self._prefilling} | {row: len(request.tokens)}
        reserved = int(np.count_nonzero(self.running.is_decoding))
        fits = not self.running.requests or self.cache.can_allocate(lengths, reserved)
        for extension in self._extensions:
            fits = fits and extension.can_admit(request)
        if fits and self.cache.recurrent and sharing:
            fits = self._snapshots.reserve(request, match, self.waiting)
        if not fits:
            self.cache.close(row)
            return None
        self.waiting.popleft()
        self.running.add_request(row, request, match.length)
        for extension in self._extensions:
            extension.admit(row, request, self.running)
        self._prefilling.append(row)
        self.cache.restore(row, match)
        if not request.started:
            request.started = True
            self._stats.requests += 1
            self._stats.reused_tokens += match.length
        self._device_rows.admit(row, request)
        return row
