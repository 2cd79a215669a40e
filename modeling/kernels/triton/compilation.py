"""Compiles Triton kernels on background threads, and under cache keys that the next process finds again."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, wait
from typing import Any

import triton

CACHE_SECONDS = 0.02
"""Time enough to read a kernel from Triton's cache on disk."""


def stabilise_cache_keys() -> None:
    """Make a kernel's key in Triton's cache the same in whichever order kernels are first launched.

    The key covers the global constants of the functions that a kernel calls, but only of those that Triton happens to
    have hashed already. So each is hashed first.
    """
    finder = getattr(triton.runtime.jit, "DependenciesFinder", None)
    if finder and (merge := getattr(finder, "_update_hash", None)):

        def hash_and_merge(self: Any, callee: Any) -> None:
            _ = callee.cache_key
            merge(self, callee)

        finder._update_hash = hash_and_merge


class Compiling(BaseException):
    """Aborts the work that launched a kernel which is still compiling. `except Exception` must not catch it."""

    def __init__(self, kernel: Future[Any]) -> None:
        self.kernel = kernel


class BackgroundCompiler(triton.AsyncCompileMode):
    """In this context, the launch of a new kernel starts its compilation and raises `Compiling`.

    The caller can then turn to other work, and find other kernels. No launch is skipped, so none ever sees inputs that
    were not computed.
    """

    def __init__(self, threads: Executor) -> None:
        super().__init__(threads)
        self.kernels: dict[str, Future[Any]] = {}

    def submit(self, key: str, build: Callable[[], Any], register: Callable[[Any], None]) -> Any:
        if key not in self.kernels:
            self.kernels[key] = self.executor.submit(_with_launcher, build)
            wait([self.kernels[key]], CACHE_SECONDS)
        if not self.kernels[key].done():
            raise Compiling(self.kernels[key])
        register(kernel := self.kernels[key].result())
        return kernel


def _with_launcher(build: Callable[[], Any]) -> Any:
    """Some versions of Triton run the C compiler for each kernel's launcher. This leaves its result in the cache."""
    kernel = build()
    triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
    return kernel
