"""Spares long calls the cost of Python's garbage collector."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEW_OBJECTS = 20_000


@contextmanager
def fewer_collections() -> Iterator[None]:
    """Every hundredth collection goes through all that torch and transformers have made, while the device waits."""
    thresholds = gc.get_threshold()
    if not 0 < thresholds[0] < _NEW_OBJECTS:
        yield
        return
    try:
        gc.set_threshold(_NEW_OBJECTS)
        yield
    finally:
        gc.set_threshold(*thresholds)
