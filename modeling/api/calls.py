"""Runs calls: one to its end, or many at once in one thread."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from typing import Any, Protocol, TypeAlias, TypeVar

from tqdm.auto import tqdm

from modeling.api.text.prompts import LoneText, prepare_together
from modeling.engine.engine import Engine
from modeling.engine.request import Job

T = TypeVar("T")
Call: TypeAlias = Generator[Job | LoneText, None, T]
"""The host's work for one call of the API. It yields each job, and is resumed when that has finished."""

_HOST_SHARE = 0.75
"""How much of a step's time the host spends on other work, while the device computes."""
_TEXTS_A_BATCH = 64
_CATCH_UP_SECONDS = 0.02
"""The host's time between two steps while the engine is short of requests."""


class Progress:
    """A bar of a job's finished requests."""

    def __init__(self, job: Job) -> None:
        self._job, self._bar = job, tqdm(total=len(job.requests), unit="request", miniters=0)

    def update(self) -> None:
        self._bar.update(len(self._job.requests) - self._job.unfinished - self._bar.n)

    def close(self) -> None:
        self.update()
        self._bar.close()


def run(engine: Engine, call: Call[T], progress: bool = False) -> T:
    """The result of `call`."""
    while True:
        try:
            job = next(call)
        except StopIteration as end:
            return end.value
        if isinstance(job, LoneText):
            continue
        if progress:
            _run_with_progress(engine, job)
        else:
            engine.run(job)


def _run_with_progress(engine: Engine, job: Job) -> None:
    bar, steps = Progress(job), engine.steps(job)
    try:
        for _ in steps:
            bar.update()
    finally:
        steps.close()
        bar.close()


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


class CallQueue:
    """Many calls in one thread. It encodes and decodes a few between each two steps, while the device computes.

    More threads would only fight the stepping thread for the GIL. Any thread may `add`, but only one may do the rest.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._new, self._ended = deque[PendingCall](), deque[tuple[Job, PendingCall]]()
        self._running: dict[Job, PendingCall] = {}
        self._listeners: dict[Job, Listener] = {}
        self._queued = deque[tuple[Job, float]]()
        """The jobs that the scheduler has not begun, each with the number of steps that it takes to begin them."""
        self._backlog = 0.0
        self._turn_started = 0.0
        self._turn_seconds = deque[float](maxlen=8)

    def __bool__(self) -> bool:
        return bool(self._new or self._running or self._ended)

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
            if time.perf_counter() - self._turn_started > max(budget, _CATCH_UP_SECONDS * (self._backlog < 1)):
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

    def _work(self, feed: Callable[[], bool]) -> bool:
        """Do the most urgent piece of work, if there is any."""
        if self._ended:
            job, pending = self._ended.popleft()
            self._resume(pending, job)
        elif self._new and self._may_start():
            self._start_some()
        else:
            return self._may_start() and feed()
        return True

    def _start_some(self) -> None:
        """Start one call; or several, as long as each has one text, since a batch is tokenised on every core."""
        waiting: list[tuple[PendingCall, LoneText]] = []
        most = 1 if self._engine.ranks_step_alike else _TEXTS_A_BATCH
        while self._new and len(waiting) < most and (text := self._resume(pending := self._new.popleft(), None)):
            waiting.append((pending, text))
        with suppress(Exception):  # Each call then tokenises its own text, and gets the error.
            prepare_together(text for _, text in waiting)
        for pending, _ in waiting:
            self._resume(pending, None)

    def _may_start(self) -> bool:
        """A few steps' worth of requests may wait. Tensor-parallel ranks must step alike, so they run one call."""
        return not self._running if self._engine.ranks_step_alike else self._backlog < 3

    def _needs_attention(self) -> bool:
        """A thread that does not step is woken only for this."""
        busy = self._new or self._queued or self._ended or self._listeners
        return bool(busy) or any(job.ended or job.cancelled for job in self._running.copy())

    def _resume(self, pending: PendingCall, ended: Job | None) -> LoneText | None:
        """Run a call up to its next job, its end, or a text that it is about to encode."""
        try:
            if ended:
                self._withdraw(ended)
            if pending.cancelled:
                return None
            if ended and ended.error:
                raise ended.error
            if isinstance(wanted := next(pending.call), LoneText):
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
        tokens = sum(request.prompt_length for request in job.requests)
        steps = max(len(job.requests) / engine.layout.requests, tokens / engine.chunk_tokens)
        self._queued.append((job, steps))
        self._backlog += steps

    def _collect(self) -> None:
        for listener in self._listeners.values():
            listener.update()
        for job in [job for job in self._running if job.ended or job.cancelled]:
            self._ended.append((job, self._running.pop(job)))
        while self._queued and not self._is_waiting(self._queued[0][0]):
            self._backlog -= self._queued.popleft()[1]

    def _is_waiting(self, job: Job) -> bool:
        return job in self._running and not all(request.started for request in job.requests[-1:])

    def _withdraw(self, job: Job) -> None:
        self._engine.withdraw(job)
        if listener := self._listeners.pop(job, None):
            listener.close()
