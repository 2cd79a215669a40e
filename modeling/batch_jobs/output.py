"""A batch job's file: a JSON line for each row, in order. It is also the record of how far the job has come."""

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count, takewhile
from typing import Any

from filelock import FileLock, Timeout
from pydantic_core import to_json

from modeling.errors import ModelingError
from modeling.evaluation.data.cells import json_safe
from modeling.evaluation.outputs import check_writable
from modeling.evaluation.store import Store, digest
from modeling.user_files import user_path

_TOPIC = "batch"
_READ_BACK = 256
_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")
"""JSON lets them stand, but `str.splitlines` cuts there."""
_CUT_OFF = re.compile(r'"finish_reason":[^:]*"length"')


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "getexif"):
        return getattr(value, "filename", "") or f"<image {hashlib.sha256(value.tobytes()).hexdigest()}>"
    return str(value)


_to_json = partial(to_json, inf_nan_mode="null", bytes_mode="base64", fallback=_plain)


def _odd_cell(cell: Any) -> str:
    """Such as half of a surrogate pair, or pandas' missing time, which differs from itself."""
    try:
        return _to_json(cell).decode()
    except (ValueError, TypeError):
        return json.dumps(json_safe(cell) if cell == cell else None)


def _json(columns: Mapping[Any, Any]) -> str:
    try:
        text = _to_json(columns).decode()
    except (ValueError, TypeError):
        text = "{" + ",".join(f"{json.dumps(str(name))}:{_odd_cell(cell)}" for name, cell in columns.items()) + "}"
    return text if text.isascii() else _LINE_BREAKS.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def rename_reserved(columns: Mapping[Any, Any], reserved: Collection[str]) -> dict[Any, Any]:
    """`columns`, with `data_` before each name that the result may need."""

    def free(name: str) -> str:
        while name in reserved or name in columns:
            name = f"data_{name}"
        return name

    return {free(name) if name in reserved else name: cell for name, cell in columns.items()}


def line_start(columns: Mapping[Any, Any], reserved: Collection[str]) -> str:
    """A line up to its result."""
    return _json(rename_reserved(columns, reserved))[:-1] + "," * bool(columns)


def line_end(result: Mapping[str, Any]) -> str:
    """The rest of a line. The first key of `result` is "error" or "output"."""
    return _json(result)[1:] + "\n"


class OutputFile:
    """Rows that finish before their turn wait in a store beside the file, which also holds the job's settings.

    Each line starts with its row, so a second run tells from the file itself whether the data is the same.
    """

    def __init__(self, name: str | os.PathLike[str], data: object, settings: Mapping[str, Any]) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name).lower().endswith((".jsonl", ".ndjson")):
            raise ModelingError(f"The output {name} must end in .jsonl.")
        self.path = user_path(name)
        check_writable(self.path, [data] if isinstance(data, str | os.PathLike) else [])
        self.rows = self.errors = self.cut_off = 0
        """Counts of the lines that are written, or that an earlier run wrote and this one has checked."""
        self.first_error = ""
        self._settings = {name: digest(value) for name, value in settings.items()}
        self._run = ""
        self._rows_read = 0
        """A stored line counts only once its row has been read, since the data may have changed."""
        self._num_stored = 0
        """The lines of those rows that wait in the store."""

    @contextmanager
    def opened(self) -> Iterator[None]:
        target = self.path.resolve()
        with ExitStack() as stack:
            try:
                target.parent.mkdir(parents=True, exist_ok=True)
                stack.enter_context(FileLock(target.with_name(f".{target.name}.lock"), timeout=0))
                self._file = stack.enter_context(target.open("ab", buffering=0))
                self._earlier = stack.enter_context(target.open("rb"))
            except Timeout:
                raise ModelingError(f"Another job is writing {self.path}.") from None
            except OSError as error:
                raise self._unwritable(error.strerror) from error
            self._store = Store(target.with_name(f"{target.name}.sqlite"))
            stack.callback(self._store.close)
            self._size, self._resuming = 0, target.stat().st_size > 0
            self._stored_settings = self._store.facts(_TOPIC).get("settings", {})
            if self._resuming and not self._stored_settings:
                raise self._refusal(f"is not empty, and no {self.path.name}.sqlite says which job wrote it")
            self._compare(self._settings.keys() | self._stored_settings.keys() - {"model"})
            yield

    def skip(self, origin: str, place: str, start: str) -> bool:
        """Whether an earlier run wrote the next row, whose line begins with `start`."""
        if not (line := self._earlier_line()):
            return False
        text = line.decode(errors="replace")
        if not text.startswith((f'{start}"output":', f'{start}"error":')):
            raise ModelingError(
                f"{self.path} was changed, or holds the results of other data: its line {self.rows + 1:,} is not "
                f"{origin}, {place}. Name another output, or cut it before that line to go on from there."
            )
        self._size += len(line)
        self._count(text[len(start) :])
        return True

    def begin(self, model_key: str) -> None:
        """Call it after the last `skip`. Nothing was changed until now."""
        if self._earlier_line():
            raise self._refusal(f"holds more rows than the {self.rows:,} of this job")
        self._settings["model"] = model_key
        self._compare(["model"])
        self._run, self._rows_read = digest(sorted(self._settings.items())), self.rows
        self._file.truncate(self._size)
        self._store.remember(_TOPIC, {"settings": self._settings})
        self._check_store()

    def finished(self, first: int, starts: Sequence[str]) -> set[int]:
        """Those of the rows from `first` on that an earlier run left in the store. Call it for all rows, in order."""
        stored = self._stored(range(first, first + len(starts)))
        valid = {index for index, (start, _) in stored.items() if start == starts[index - first]}
        self._discard(stored.keys() - valid)
        self._rows_read, self._num_stored = first + len(starts), self._num_stored + len(valid)
        self._write_stored()
        return valid

    def add(self, lines: dict[int, tuple[str, str]]) -> None:
        """Take the start and end of finished lines, by row. They are safe from a kill when this returns."""
        self._write(self._pop_next(lines))
        if lines:
            self._store.put((self._run, _key(index), {"line": line}) for index, line in lines.items())
            self._num_stored += len(lines)
        self._write_stored()
        self._check_store()

    def end(self) -> None:
        try:
            os.fsync(self._file.fileno())
        except OSError as error:
            raise self._unwritable(error.strerror) from error

    def _earlier_line(self) -> bytes:
        """The file's next line, up to the first that a kill has cut short or a power cut has filled with zeros."""
        line = self._earlier.readline() if self._resuming else b""
        self._resuming = line.endswith(b"\n") and b"\0" not in line
        return line if self._resuming else b""

    def _compare(self, names: Collection[str]) -> None:
        differing = sorted(name for name in names if self._settings.get(name) != self._stored_settings.get(name))
        if differing and (self._resuming or self.rows):
            raise self._refusal(f"was written with another {' and '.join(differing)}")

    def _pop_next(self, lines: dict[int, tuple[str, str]]) -> list[tuple[str, str]]:
        """Remove and return those of `lines` that continue the file without a gap."""
        return [lines.pop(index) for index in takewhile(lines.__contains__, count(self.rows))]

    def _write_stored(self) -> None:
        """Move the lines whose turn has come from the store to the file."""
        while self._num_stored and self.rows < self._rows_read and self._stored(range(first := self.rows, first + 1)):
            self._write(self._pop_next(self._stored(range(first, min(first + _READ_BACK, self._rows_read)))))
            self._discard(range(first, self.rows))
            self._num_stored -= self.rows - first
            self._check_store()

    def _write(self, lines: Sequence[tuple[str, str]]) -> None:
        content = "".join(start + end for start, end in lines).encode()
        try:
            left = memoryview(content)
            while left:
                left = left[self._file.write(left) :]
        except OSError as error:
            with suppress(OSError):
                self._file.truncate(self._size)
            raise self._unwritable(error.strerror) from error
        self._size += len(content)
        for _, end in lines:
            self._count(end)

    def _count(self, end: str) -> None:
        self.rows += 1
        if end.startswith('"error":'):
            self.errors += 1
            self.first_error = self.first_error or f"row {self.rows:,}: {json.loads('{' + end)['error']}"
        elif _CUT_OFF.search(end):
            self.cut_off += 1

    def _stored(self, indices: range) -> dict[int, tuple[str, str]]:
        records = self._store.get(self._run, map(_key, indices))
        return {int.from_bytes(key): tuple(record["line"]) for key, record in records.items()}

    def _discard(self, indices: Collection[int]) -> None:
        if indices:
            self._store.discard(self._run, map(_key, indices))

    def _check_store(self) -> None:
        for note in self._store.notes:
            raise self._unwritable(note.removesuffix("."))

    def _unwritable(self, cause: str | None) -> ModelingError:
        return ModelingError(f"{self.path} cannot be written: {cause}. Once it can, the same command goes on.")

    def _refusal(self, problem: str) -> ModelingError:
        return ModelingError(f"{self.path} {problem}. Name another output, or delete it to start again.")


def _key(index: int) -> bytes:
    return index.to_bytes(8)
