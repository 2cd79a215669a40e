"""The results that a sweep keeps on disk, so that the next one need not compute them again."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from modeling.evaluation.metrics.metric import Record

VERSION = 2
"""Raise it when records change in form or meaning, and say in `migration` which older ones are still right."""


class Stored(NamedTuple):
    records: list[Record]
    notes: list[str]
    """The notes of the run, without the task's."""
    key: list[Any] | None = None
    """Stands for all that the records were made from."""
    version: int = VERSION


def file_marks(paths: Iterable[Path]) -> list[tuple[str, int, int]]:
    """What changes when one of the files does. Whatever is not a file, or is gone by now, has no mark."""
    marks = []
    for path in filter(os.path.isfile, paths):
        with suppress(OSError):
            status = path.stat()
            marks.append((path.name, status.st_size, status.st_mtime_ns))
    return sorted(marks)


def _checksum(records: list[Record]) -> str:
    return hashlib.sha256(json.dumps(records).encode()).hexdigest()


def stored_form(stored: Stored) -> str:
    heading = {"version": stored.version, "key": stored.key, "checksum": _checksum(stored.records)}
    return json.dumps(heading | {"notes": stored.notes, "examples": stored.records})


def recall(path: Path) -> Stored | None:
    """The result of an earlier sweep, if it is as it was written."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        content = json.loads(path.read_bytes())
        if content["checksum"] == _checksum(content["examples"]):
            notes = list(map(str, content.get("notes", [])))
            return Stored(content["examples"], notes, content["key"], content["version"])
    return None
