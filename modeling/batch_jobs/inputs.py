"""The rows of a batch job, read as a stream, a window at a time."""

import os
from collections.abc import Generator, Mapping, Sized
from contextlib import closing
from functools import partial
from itertools import chain, islice
from typing import Any, NamedTuple

from modeling.errors import ModelingError
from modeling.evaluation.data.examples import Example
from modeling.evaluation.data.hf_datasets import Selection
from modeling.evaluation.data.prompts import PromptFormat, PromptReader
from modeling.evaluation.data.rows import Data, Row, read_rows
from modeling.user_files import user_path

WINDOW = 256
"""So many rows show which columns there are."""


class Window(NamedTuple):
    """Rows that follow each other, the first of which has the number `start`."""

    start: int
    rows: list[Row]
    reader: PromptReader | None
    """None if the rows have no layout in common."""


class Inputs:
    """Making it reads the first window, so that unusable data is refused before a model is loaded."""

    def __init__(self, data: Data, options: Any, hub: Mapping[str, Any]) -> None:
        self._format, self._file_notes, self._notes = PromptFormat(options), list[str](), dict[str, str]()
        selection = Selection(options.split, options.subset, (), options.limit, hub, keeps_bad_lines=True)
        self.origin, self._stream = read_rows(data, self._format.is_column, selection, self._file_notes)
        self._rows = islice(self._stream, options.limit)
        self.error: Exception | None = None
        """What ended the reading early. The rows before it are still given."""
        first = self._next_rows()
        if not (readable := [row for row in first if not row.error]):
            raise (first[0].error if first else self.error) or ModelingError(f"{self.origin} holds no rows.")
        self._first = Window(0, first, reader := PromptReader(self.origin, readable, self._format))
        if all(row.clash(chain(*reader.parts.values())) for row in readable):
            reader.check_names(readable[0])

    @property
    def notes(self) -> list[str]:
        return [*self._file_notes, *self._notes.values()]

    def windows(self) -> Generator[Window, None, None]:
        window = self._first
        with closing(self._stream):
            while window.rows:
                yield window
                rows = self._next_rows()
                window = Window(window.start + len(window.rows), rows, self._reader(rows))

    def example(self, window: Window, row: Row) -> Example:
        """Raises the row's error, if it has one. That names the row's place only if it has no columns to show."""
        try:
            if row.error:
                raise row.error
            reader = window.reader
            if not (reader and reader.fits(row)):
                reader = PromptReader(self.origin, [row], self._format)
            example = reader.example(row)
        except ModelingError as error:
            problem = str(error).removeprefix(f"{self.origin}, ").removeprefix(f"{self.origin}: ")
            raise ModelingError(problem.removeprefix(f"{row.place}: ") if row.written else problem) from error
        self._notes = reader.notes | self._notes
        return example

    def _next_rows(self) -> list[Row]:
        rows: list[Row] = []
        try:
            rows += islice(self._rows, WINDOW)
        except Exception as error:  # A user's iterator may raise anything.
            self.error = error
        return rows

    def _reader(self, rows: list[Row]) -> PromptReader | None:
        try:
            return PromptReader(self.origin, [row for row in rows if not row.error], self._format)
        except ModelingError:
            return None


def expected_rows(data: Data, limit: int | None) -> int | None:
    """About how many rows there are, for a progress bar, where that is quickly found."""
    if not isinstance(data, str | os.PathLike):
        count = len(data) if isinstance(data, Sized) else None
    elif not limit and (path := user_path(data)).suffix == ".jsonl" and path.is_file():
        with path.open("rb") as file:
            count = sum(block.count(b"\n") for block in iter(partial(file.read, 1 << 20), b""))
    else:
        count = None
    return min(filter(None, (count, limit)), default=None)
