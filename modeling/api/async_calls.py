"""Calls for asyncio. One thread encodes, steps and decodes for all of them, so the event loop stays free."""

import asyncio
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeAlias, TypeVar

from modeling.api.call_queue import CallQueue, PendingCall
from modeling.api.calls import Call, Progress
from modeling.api.completion import Completion
from modeling.api.streams import StreamedText, not_ended
from modeling.engine.engine import Engine
from modeling.engine.request import Job

T = TypeVar("T")
_Post: TypeAlias = Callable[[Any], None]


class AsyncCalls:
    """Serves any number of event loops. Its thread starts with the first call."""

    def __init__(self, engine: Engine) -> None:
        self._queue = CallQueue(engine, catch_up_seconds=0.02)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="modeling-async")
        self._scheduled = False
        self._outbox: dict[asyncio.AbstractEventLoop, list[tuple[_Post, Any]]] = defaultdict(list)
        """Waking a loop takes a system call and the GIL, so each is woken once a step."""

    async def run(self, call: Call[T], progress: bool = False) -> T:
        future = asyncio.get_running_loop().create_future()
        pending = PendingCall(call, self.to_loop(partial(_settle, future)), Progress if progress else None)
        try:
            self.start(pending)
            return await future
        finally:
            pending.cancel()

    def start(self, pending: PendingCall) -> None:
        self._queue.add(pending)
        if not self._scheduled:
            self._scheduled = True
            try:
                self._thread.submit(self._drive)
            except BaseException:
                self._scheduled = False
                raise

    def to_loop(self, receive: _Post) -> _Post:
        """A function for the calls' thread, whose argument reaches `receive` in the loop that is running now."""
        loop = asyncio.get_running_loop()
        return lambda value: self._outbox[loop].append((receive, value))

    def _drive(self) -> None:
        self._scheduled = False
        while self._queue:
            try:
                deque(self._queue.work(), maxlen=0)
                self._send()
                self._queue.wait()
            except BaseException as error:  # from a hook, or the device
                self._queue.fail_newest(error)
            self._send()

    def _send(self) -> None:
        while self._outbox:
            loop, messages = self._outbox.popitem()
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(_deliver, messages)


def _deliver(messages: list[tuple[_Post, Any]]) -> None:
    for receive, value in messages:
        receive(value)


def _settle(future: asyncio.Future[Any], outcome: Any) -> None:
    if not future.done():
        (future.set_exception if isinstance(outcome, BaseException) else future.set_result)(outcome)


class _Sender:
    """Sends a stream's new text after each step."""

    def __init__(self, make_text: Callable[[], StreamedText], post: _Post) -> None:
        self._make_text, self._post = make_text, post

    def call(self) -> Call[None]:
        self.text = self._make_text()
        yield Job([self.text.request])
        self._post(self.text.last_piece())

    def update(self) -> None:
        if piece := self.text.next_piece():
            self._post(piece)

    def close(self) -> None:
        pass


async def _pieces(
    calls: AsyncCalls, make_text: Callable[[], StreamedText], ended: list[StreamedText]
) -> AsyncGenerator[str, None]:
    inbox = asyncio.Queue[str | BaseException | None]()
    sender = _Sender(make_text, post := calls.to_loop(inbox.put_nowait))
    pending = PendingCall(sender.call(), post, lambda _: sender)
    try:
        calls.start(pending)
        while (piece := await inbox.get()) is not None:
            if isinstance(piece, BaseException):
                raise piece
            if piece:
                yield piece
    finally:
        pending.cancel()
    ended.append(sender.text)
    sender.text.finish_reason()


class AsyncStream(AsyncGenerator[str, None]):
    """An async generator of pieces of text. Closing or dropping it, or cancelling its reader, ends the request."""

    def __init__(self, calls: AsyncCalls, make_text: Callable[[], StreamedText]) -> None:
        self._ended: list[StreamedText] = []
        self._pieces = _pieces(calls, make_text, self._ended)

    @property
    def completion(self) -> Completion:
        """The whole output, once the stream has ended."""
        if not self._ended:
            raise not_ended()
        return self._ended[0].completion()

    async def asend(self, value: None) -> str:
        return await self._pieces.asend(value)

    async def athrow(self, *error: Any) -> str:
        return await self._pieces.athrow(*error)
