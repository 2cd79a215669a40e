"""Keeps each example's record from the moment that it is finished, in one SQLite file that processes can share."""

import hashlib
import inspect
import json
import os
import sqlite3
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from modeling.errors import ModelingError
from modeling.evaluation.metrics.metric import Record
from modeling.evaluation.spool import batched

VERSION = 3
"""Versions 1 and 2 were a JSON file for each checkpoint, which `sweep/migration.py` reads."""
_SCHEMA = f"""
CREATE TABLE IF NOT EXISTS records (run TEXT, example BLOB, record TEXT, PRIMARY KEY (run, example));
CREATE TABLE IF NOT EXISTS facts (topic TEXT, name TEXT, value TEXT, PRIMARY KEY (topic, name));
PRAGMA user_version = {VERSION};
"""
_LOCAL_FILE_SYSTEMS = ("ext", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay", "apfs", "hfs", "ntfs")
_WAIT_SECONDS = 60


def digest(*parts: Any) -> str:
    """A key that is equal, in any process, for equal `parts`."""
    return hashlib.blake2b(json.dumps(parts, default=_as_json).encode(), digest_size=16).hexdigest()


def _as_json(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if inspect.isroutine(value):
        return [value.__qualname__, value.__doc__, str(inspect.signature(value))]
    shows_address = type(value).__repr__ is object.__repr__
    return [type(value).__qualname__, repr(getattr(value, "__dict__", ""))] if shows_address else repr(value)


def _is_local(path: Path) -> bool:
    mounts = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    nearest = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return nearest is not None and nearest.fstype.lower().startswith(_LOCAL_FILE_SYSTEMS)


class Store:
    """Records by run and example, and small facts by namespace and name. A run is one model under one set of settings.

    A store that fails, as on a full disk, never ends the work: it says so in `notes`. With no `path` it keeps nothing.
    """

    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.notes: dict[str, None] = {}
        self._database: sqlite3.Connection | None = None
        if path is None:
            return
        try:
            self._open(path)
        except (sqlite3.Error, OSError) as error:
            self._failed(error)

    def close(self) -> None:
        if self._database:
            self._database.close()
        self._database = None

    def get(self, run: str, examples: Iterable[bytes]) -> dict[bytes, Record]:
        query = "SELECT example, record FROM records WHERE run = ? AND example IN ({})"
        batches = (self._read(query.format(",".join("?" * len(keys))), run, *keys) for keys in batched(examples, 900))
        return {example: record for batch in batches for example, record in batch.items()}

    def put(self, records: Iterable[tuple[str, bytes, Record]]) -> None:
        """Store each (run, example, record). They are safe from a kill when this returns."""
        rows = ((run, example, json.dumps(record)) for run, example, record in records)
        self._write("INSERT OR REPLACE INTO records VALUES (?, ?, ?)", rows)

    def discard(self, run: str, examples: Iterable[bytes]) -> None:
        self._write("DELETE FROM records WHERE run = ? AND example = ?", ((run, example) for example in examples))

    def facts(self, namespace: str) -> dict[str, Any]:
        return self._read("SELECT name, value FROM facts WHERE topic = ? ORDER BY rowid", namespace)

    def remember(self, namespace: str, facts: Mapping[str, Any]) -> None:
        rows = ((namespace, _encodable(name), json.dumps(value)) for name, value in facts.items())
        self._write("INSERT OR REPLACE INTO facts VALUES (?, ?, ?)", rows)

    def _open(self, path: Path) -> None:
        path = Path(os.path.realpath(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        database = sqlite3.connect(path, timeout=_WAIT_SECONDS)
        try:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > VERSION:
                raise ModelingError(f"{path} was written by a later release. Upgrade, or name another output.")
            # A write-ahead log spares each commit its fsync, but needs shared memory, which machines do not have.
            with suppress(sqlite3.OperationalError):  # Another process is setting it.
                database.execute(f"PRAGMA journal_mode = {'WAL' if _is_local(path) else 'TRUNCATE'}")
            database.execute("PRAGMA synchronous = NORMAL")
            if version < VERSION:
                database.executescript(f"BEGIN IMMEDIATE; {_SCHEMA} COMMIT;")
        except BaseException:
            database.close()
            raise
        self._database = database

    def _read(self, query: str, *values: Any) -> dict[Any, Any]:
        """The second column, parsed as JSON, by the first. What cannot be read counts as missing."""
        rows = {}
        try:
            if self._database:
                with closing(self._database.execute(query, values)) as cursor:
                    for key, text in cursor:
                        with suppress(ValueError, TypeError):
                            rows[key] = json.loads(text)
        except sqlite3.Error as error:
            self._failed(error)
        return rows

    def _write(self, statement: str, rows: Iterable[Sequence[Any]], may_retry: bool = True) -> None:
        rows = list(rows)
        try:
            if self._database:
                with self._database:
                    self._database.executemany(statement, rows)
        except sqlite3.Error as error:
            if self._failed(error) and may_retry:
                self._write(statement, rows, may_retry=False)

    def _failed(self, error: Exception) -> bool:
        """Note the error. A damaged file is moved aside, and a new one begun. Returns whether that was done."""
        if self.path and getattr(error, "sqlite_errorname", "").startswith(("SQLITE_NOTADB", "SQLITE_CORRUPT")):
            self.close()
            with suppress(sqlite3.Error, OSError):
                self.path.rename(aside := self.path.with_name(f"{self.path.name}.damaged-{time.time_ns()}"))
                self.notes[f"{self.path} was damaged, so it was moved to {aside.name} and begun anew."] = None
                self._open(self.path)
                return True
        self.notes[f"Results were not stored in {self.path}: {error}."] = None
        return False


def _encodable(text: str) -> str:
    """A path in a note may hold bytes that are not UTF-8."""
    return text.encode(errors="backslashreplace").decode()


class StoredRun(NamedTuple):
    """The records of one model under one set of settings."""

    store: Store
    key: str
    cache_options: str = ""
    """A digest of the options that size the KV cache. An output that filled the cache holds only under these."""

    def get(self, examples: Sequence[bytes]) -> dict[bytes, Record]:
        return self.store.get(self.key + self.cache_options, examples) | self.store.get(self.key, examples)

    def put(self, records: Mapping[bytes, Record]) -> None:
        self.store.put(
            (self.key + self.cache_options * record.get("filled_cache", False), example, record)
            for example, record in records.items()
        )

    def discard(self, examples: Sequence[bytes]) -> None:
        for run in (self.key, self.key + self.cache_options):
            self.store.discard(run, examples)

    @property
    def notes(self) -> list[str]:
        return list(self.store.facts(self.key))

    def add_notes(self, notes: Iterable[str]) -> None:
        self.store.remember(self.key, dict.fromkeys(notes))


NOT_STORED = StoredRun(Store(None), "")
