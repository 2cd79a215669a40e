"""The results that a sweep keeps on disk, so that the next one need not compute them again."""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from modeling.evaluation.metrics import Record

VERSION = 1
"""Raise it when records change in form or meaning: results on disk are then computed again."""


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


def stored_form(key: list[Any], records: list[Record]) -> str:
    """`key` stands for all that the records were made from."""
    return json.dumps({"version": VERSION, "key": key, "checksum": _checksum(records), "examples": records})


def recall(path: Path, key: list[Any]) -> list[Record] | None:
    """The records of an earlier sweep, if they are unchanged and were made from the same inputs."""
    with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
        content = json.loads(path.read_bytes())
        if (content["version"], content["key"], content["checksum"]) == (VERSION, key, _checksum(content["examples"])):
            return content["examples"]
    return None
