"""Joins a Ray cluster, or starts one that never reaches beyond this machine."""

import importlib.util
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest import mock

from modeling.errors import ModelingError

_NO_REPORTS = {"RAY_USAGE_STATS_ENABLED": "0"}
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
"""It holds on Linux too. Without it, Ray asks for the route to a public DNS server and listens on every address."""
_OBJECT_STORE_BYTES = 1 << 30
"""Only pieces of work pass through it. Ray would take a third of the memory."""


def import_ray() -> Any:
    if importlib.util.find_spec("ray") is None:
        raise ModelingError("Replicas need Ray: install the extra `ray`.")
    import ray

    return ray


@contextmanager
def loopback_only() -> Iterator[None]:
    """A Ray node that is started within this block uses 127.0.0.1 alone, and has no dashboard process.

    Even with the dashboard and usage reports off, that process asks the metadata addresses of three clouds where it is.
    """
    import_ray()
    with (
        mock.patch.dict(os.environ, _LOOPBACK | _NO_REPORTS),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
    ):
        yield


@contextmanager
def connected() -> Iterator[Any]:
    """The module `ray`, connected: as the program has it, or to the cluster at RAY_ADDRESS, or to a new local one."""
    ray = import_ray()
    if ray.is_initialized():
        yield ray
        return
    address, quiet = os.environ.get("RAY_ADDRESS") or "local", {"logging_level": logging.ERROR, "log_to_driver": False}
    on_sigterm = signal.getsignal(signal.SIGTERM)
    try:
        if address == "local":
            with loopback_only():
                ray.init(address, include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **quiet)
        else:
            try:
                ray.init(address, **quiet)
            except (ConnectionError, ValueError, RuntimeError) as error:
                raise ModelingError(f"The Ray cluster at RAY_ADDRESS={address} cannot be joined: {error}") from error
        _handle_sigterm(on_sigterm if callable(on_sigterm) else lambda number, _: sys.exit(128 + number))
        yield ray
    finally:
        ray.shutdown()
        _handle_sigterm(on_sigterm)


def _handle_sigterm(handler: Any) -> None:
    """Schedulers stop a job with SIGTERM. Ray replaces the program's handler by one that prints a native stack."""
    with suppress(ValueError, TypeError):  # This is not the main thread, or the handler was not set from Python.
        signal.signal(signal.SIGTERM, handler)
