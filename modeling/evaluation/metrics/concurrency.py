"""Calls a user's function, plain or async, many times at once."""

import asyncio
import functools
import inspect
import os
import threading
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from itertools import islice
from typing import Any, TypeVar

T = TypeVar("T")
R = TypeVar("R")
_STARTING = threading.Lock()


@functools.cache
def _event_loop(process: int) -> asyncio.AbstractEventLoop:
    """One for the life of a process, since an async HTTP client keeps to the loop that it was first used in."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="modeling-scorers", daemon=True).start()
    return loop


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except (SystemExit, KeyboardInterrupt) as error:  # Either would stop the loop, with the other calls in it.
        raise RuntimeError(repr(error)) from error


def result_of(returned: Any) -> Any:
    """What a function returned, or if that is awaitable, its result. It also works where an event loop is running."""
    if not inspect.isawaitable(returned):
        return returned
    with _STARTING:
        loop = _event_loop(os.getpid())
    return asyncio.run_coroutine_threadsafe(_awaited(returned), loop).result()


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)


def as_finished(function: Callable[[T], R], items: Iterable[T], at_once: int) -> Iterator[tuple[int, R]]:
    """Each item's index and result. No call starts once one has raised, or the iterator is closed."""
    waiting, pool = enumerate(items), ThreadPoolExecutor(at_once)
    try:
        running = {pool.submit(function, item): index for index, item in islice(waiting, at_once)}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
                running |= {pool.submit(function, item): index for index, item in islice(waiting, 1)}
    finally:
        pool.shutdown(wait=False)
