"""Runs many calls in one thread."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import Any, NamedTuple, Protocol

from modeling.api.calls import Call
from modeling.api.text.prompts import Texts, prepare_together
from modeling.engine.engine import Engine
from modeling.engine.request import Job

_HOST_SHARE = 0.75
"""How much of a step's time the host spends on other work, while the device computes."""
_TEXTS_A_BATCH, _BATCHES_AHEAD = 32, 4
_WAVES_AHEAD = 2
"""Requests of one length all end in one step. The next wave must be encoded by then, while they decode."""


class Listener(Protocol):
    """Follows a call's job step by step."""

    def update(self) -> None: ...

    def close(self) -> None: ...


class PendingCall:
    """A call in a `CallQueue`. `on_end` gets its result or its exception. Any thread may `cancel` it."""

    def __init__(
        self, call: Call[Any], on_end: Callable[[Any], None], listen: Callable[[Job], Listener] | None = None
    ) -> None:
        self.call, self.on_end, self.listen = call, on_end, listen
        self.job: Job | None = None
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        if job := self.job:
            job.cancelled = True


class _Backlog:
    """The jobs that the scheduler has not begun."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._jobs = engine, deque[tuple[Job, float, float]]()
        self.steps = self.waves = 0.0
        """How many steps it takes to begin them, and how often they would fill the engine."""

    def __bool__(self) -> bool:
        return bool(self._jobs)

    def add(self, job: Job) -> None:
        layout, tokens = self._engine.layout, sum(request.prompt_length for request in job.requests)
        steps = max(len(job.requests) / layout.requests, tokens / self._engine.chunk_tokens)
        waves = max(len(job.requests) / layout.requests, tokens / layout.tokens)
        if any(request.images for request in job.requests):  # Their pixels wait in the host's memory.
            waves = max(waves, steps)
        self._jobs.append((job, steps, waves))
        self.steps, self.waves = self.steps + steps, self.waves + waves

    def update(self) -> None:
        while self._jobs and ((job := self._jobs[0][0]).ended or job.cancelled or job.requests[-1].started):
            _, steps, waves = self._jobs.popleft()
            self.steps, self.waves = self.steps - steps, self.waves - waves


class _Tokenising(NamedTuple):
    future: futures.Future[None]
    calls: list[PendingCall]


class CallQueue:
    """It encodes and decodes a few calls between each two steps, while the device computes.

    More threads would only fight the stepping thread for the GIL, but for one that tokenises, which needs none. Any
    thread may `add`, but only one may do the rest. While the engine is short of requests, the next step waits up to
    `catch_up_seconds` for more: a small prefill costs the host as much as a full one.
    """

    def __init__(self, engine: Engine, catch_up_seconds: float) -> None:
        self._engine, self._catch_up_seconds = engine, catch_up_seconds
        self._new, self._ended = deque[PendingCall](), deque[tuple[Job, PendingCall]]()
        self._tokenising = deque[_Tokenising]()
        self._tokenizer_thread = futures.ThreadPoolExecutor(1, thread_name_prefix="modeling-tokenizer")
        self._running: dict[Job, PendingCall] = {}
        self._listeners: dict[Job, Listener] = {}
        self._backlog = _Backlog(engine)
        self._turn_started = 0.0
        self._turn_seconds = deque[float](maxlen=8)

    def __bool__(self) -> bool:
        return bool(self._new or self._tokenising or self._running or self._ended)

    def add(self, pending: PendingCall) -> None:
        self._new.append(pending)

    def work(self, feed: Callable[[], bool] = lambda: False) -> Iterator[None]:
        """Finish and start calls while the device should be busy with its step, and yield after each piece of work.

        `feed` is called while the engine could use more calls. It returns whether it has more work.
        """
        self._turn_started = time.perf_counter()
        budget = _HOST_SHARE * min(self._turn_seconds, default=0.0)
        while self._work(feed):
            yield
            if time.perf_counter() - self._turn_started > max(
                budget, self._catch_up_seconds * (self._backlog.steps < 1)
            ):
                break

    def wait(self) -> None:
        """Make a step, or wait for another thread's. A fault in the step is raised."""
        if self._running:
            self._engine.wait(self._needs_attention)
            self._turn_seconds.append(time.perf_counter() - self._turn_started)
            self._collect()

    def fail_newest(self, error: BaseException) -> None:
        """Make one call answer for a fault in a step, as the thread that was stepping would."""
        self._collect()
        if self._running:
            job, pending = self._running.popitem()
            self._withdraw(job)
            pending.on_end(error)

    def close(self) -> None:
        """Cancel every call."""
        jobs = [*self._running, *(job for job, _ in self._ended)]
        for job in jobs:
            job.cancelled = True
        for job in jobs:
            self._withdraw(job)
        self._tokenizer_thread.shutdown(wait=False, cancel_futures=True)

    def _work(self, feed: Callable[[], bool]) -> bool:
        """Do the most urgent piece of work, if there is any."""
        if self._tokenising and self._tokenising[0].future.done():  # After an error, each call tokenises for itself.
            self._advance(deque(self._tokenising.popleft().calls), None)
        elif self._ended:
            job, pending = self._ended.popleft()
            self._resume(pending, job)
        elif self._new and self._may_start():
            self._advance(self._new, 1 if self._engine.ranks_step_alike else _TEXTS_A_BATCH)
        elif not (self._may_start() and feed()):
            if not self._tokenising or self._backlog.steps >= 1:
                return False
            futures.wait([self._tokenising[0].future], self._catch_up_seconds)
        return True

    def _advance(self, calls: deque[PendingCall], most_texts: int | None) -> None:
        """Resume all `calls`, or with `most_texts` as many as give that many. Their texts are tokenised together."""
        waiting, count = dict[PendingCall, Texts](), 0
        while calls and (most_texts is None or count < most_texts):
            if texts := self._resume(pending := calls.popleft(), None):
                waiting[pending] = texts
            count += len(texts.inputs) if texts else _TEXTS_A_BATCH
        if waiting:
            future = self._tokenizer_thread.submit(prepare_together, waiting.values())
            self._tokenising.append(_Tokenising(future, list(waiting)))

    def _may_start(self) -> bool:
        if self._engine.ranks_step_alike:
            return not (self._running or self._tokenising)
        return self._backlog.waves < _WAVES_AHEAD and len(self._tokenising) < _BATCHES_AHEAD

    def _needs_attention(self) -> bool:
        """A thread that does not step is woken only for this."""
        busy = self._new or self._tokenising or self._backlog or self._ended or self._listeners
        return bool(busy) or any(job.ended or job.cancelled for job in self._running.copy())

    def _resume(self, pending: PendingCall, ended: Job | None) -> Texts | None:
        """Run a call up to its next job, its end, or texts that it is about to encode."""
        try:
            if ended:
                self._withdraw(ended)
            if pending.cancelled:
                return None
            if ended and ended.error:
                raise ended.error
            if isinstance(wanted := next(pending.call), Texts):
                return wanted
            self._submit(pending, wanted)
        except StopIteration as end:
            pending.on_end(end.value)
        except Exception as error:
            if pending.job and self._running.pop(pending.job, None):
                self._withdraw(pending.job)
            pending.on_end(error)
        return None

    def _submit(self, pending: PendingCall, job: Job) -> None:
        engine, pending.job = self._engine, job
        self._running[job] = pending
        engine.submit(job)
        if pending.cancelled:
            job.cancelled = True
        if pending.listen:
            self._listeners[job] = pending.listen(job)
        if job.requests:
            self._backlog.add(job)

    def _collect(self) -> None:
        for listener in self._listeners.values():
            listener.update()
        for job in [job for job in self._running if job.ended or job.cancelled]:
            self._ended.append((job, self._running.pop(job)))
        self._backlog.update()

    def _withdraw(self, job: Job) -> None:
        self._engine.withdraw(job)
        self._backlog.update()
        if listener := self._listeners.pop(job, None):
            listener.close()
