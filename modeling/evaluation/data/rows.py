"""Reads rows as a stream from files as people save them, and remembers the line of every row."""

import io
import os
import re
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from modeling.errors import ModelingError, unknown
from modeling.evaluation.data.columns import column_key
from modeling.evaluation.data.conversations import are_turns
from modeling.evaluation.data.delimited import HEADER_WITHIN, find_header, read_table
from modeling.evaluation.data.hf_datasets import (
    ARROW_FILES,
    Selection,
    files_of,
    has_stored_images,
    is_dataset,
    read_dataset,
    stored_rows,
)
from modeling.evaluation.data.json_files import json_rows
from modeling.evaluation.data.text_files import COMPRESSED, joined, read_pieces, whole_lines
from modeling.user_files import user_path

Data: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | str]
SPLITS = ("line", "paragraph", "file")
_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")


class Row(NamedTuple):
    place: str
    """Such as "line 7"."""
    cells: dict[str, Any]
    """By `column_key`."""
    written: Mapping[str, Any]
    """By the names that the data has."""
    flat: bool = False
    """Whether the row comes from a table, which can hold a list only as text."""
    folder: Path = Path()
    """Where the paths of its images start."""
    error: ModelingError | None = None
    """Why the row cannot be read, where the rows after it still can. It then has no cells."""

    def clash(self, keys: Iterable[str]) -> str | None:
        """Says which of its names mean the same of the columns `keys`. Others may, as `_id` and `id` do."""
        for key in keys if len(self.cells) < len(self.written) else ():
            if len(names := [str(name) for name in self.written if column_key(name) == key]) > 1:
                return f"the names {' and '.join(names)} mean the same column"
        return None


def make_row(origin: str, idx: str, value: Any) -> Row:
    if isinstance(value, str):
        return Row(idx, {"text": value}, {"text": value})
    if isinstance(value, ModelingError):
        return Row(idx, {}, {}, error=value)
    if not isinstance(value, Mapping):
        if are_turns(value):
            return Row(idx, {"messages": value}, {"messages": value})
        problem = f"an example must be an object or a text, not {value!r:.60}"
        return Row(idx, {}, {}, error=ModelingError(f"{origin}, {idx}: {problem}."))
    written = {name: cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in value.items()}
    return Row(idx, {column_key(name): cell for name, cell in written.items()}, written)


def read_rows(
    data: Data, is_column: Callable[[str], bool], selection: Selection, notes: list[str]
) -> tuple[str, Generator[Row, None, None]]:
    """The data's name and its rows. `is_column` knows a header by its keys. What was assumed is added to `notes`."""
    if isinstance(data, str | os.PathLike):
        origin, path = os.fspath(data), user_path(data)
        if is_dataset(data, path):
            return origin, _dataset_rows(origin, path, is_column, selection, notes)
        if selection.subset is not None:
            raise ModelingError(f"subset applies to a data set on the hub, which {origin} is not.")
        return origin, _file_rows(path, is_column, selection, notes)
    is_rows = isinstance(data, Iterable) and not isinstance(data, Mapping | bytes | io.IOBase)
    if not is_rows or selection.split or selection.subset:
        raise ModelingError("The data must be a path or a hub id, or a list of examples without split= and subset=.")
    is_frame = hasattr(data, "iterrows")
    values = _frame_rows(data) if is_frame else stored_rows(data) if has_stored_images(data) else data
    return "The data", _numbered("The data", values, flat=is_frame)


def _numbered(origin: str, values: Iterable[Any], **fields: Any) -> Generator[Row, None, None]:
    return (make_row(origin, f"item {number}", value)._replace(**fields) for number, value in enumerate(values, 1))


def _frame_rows(frame: Any) -> Iterator[Any]:
    """Iterating over a pandas DataFrame would give the names of its columns."""
    for start in range(0, len(frame), 1024):
        yield from frame.iloc[start : start + 1024].to_dict("records")


def _dataset_rows(
    origin: str, path: Path, is_column: Callable[[str], bool], selection: Selection, notes: list[str]
) -> Generator[Row, None, None]:
    files = files_of(path, selection, notes)
    if files and files[0].suffix.lower() not in ARROW_FILES:
        for file in files:
            with closing(_file_rows(file, is_column, selection._replace(split=None), notes)) as rows:
                yield from (row._replace(place=f"{file.name}, {row.place}") for row in rows)
    else:
        values = read_dataset(path, files, selection, notes)
        for row in _numbered(origin, values, folder=path if path.is_dir() else path.parent):
            yield row._replace(cells={key: cell for key, cell in row.cells.items() if cell is not None})


def _file_rows(
    path: Path, is_column: Callable[[str], bool], selection: Selection, notes: list[str]
) -> Generator[Row, None, None]:
    origin, folder, split = str(path), path.parent, selection.split
    suffix = (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ModelingError(f"{path} is a workbook. Save it as CSV.")
    if split is not None and suffix in (*_JSON, *_TABLES):
        raise ModelingError(f"split applies to plain text and to data sets, and {path} is neither.")
    if split is not None and split not in SPLITS:
        raise unknown("split", split, SPLITS)
    pieces = read_pieces(path, notes, selection.keeps_bad_lines)
    head = [] if suffix in _JSON or split else _head(pieces)
    start, pieces = "".join(head), chain(head, pieces)
    if suffix in _JSON or re.match(r'\s*(\{\s*"|\[\s*[{"])', start):
        yield from (make_row(origin, *row)._replace(folder=folder) for row in json_rows(origin, pieces))
        return
    header, lines = find_header(start, is_column, suffix), whole_lines(pieces, origin)
    if header and (suffix in _TABLES or (header.line == 0 and header.known > 1 and header.heads_rows)):
        with closing(read_table(path, lines, header, selection.rows, notes)) as table:
            for line, cells in table:
                yield make_row(origin, f"line {line}", cells)._replace(flat=True, folder=folder)
    elif suffix in _TABLES:
        raise ModelingError(
            f"{path} has no header with a known column, such as text, question, choices or answer, in its first "
            f"{HEADER_WITHIN} lines. Add one, or name your columns with columns= (--column)."
        )
    else:
        texts = _texts(origin, lines, split or "line")
        yield from (make_row(origin, f"line {line}", text) for line, text in texts if text.strip())


def _head(pieces: Iterator[str]) -> list[str]:
    """Enough of a file's start to tell its format and find its header."""
    head, size = list[str](), 0
    while len(head) < 2000 and size < 4 << 20 and (piece := next(pieces, "")):
        head.append(piece)
        size += len(piece)
    return head


def _texts(origin: str, lines: Iterator[str], split: str) -> Iterator[tuple[int, str]]:
    """The examples of plain text, each with its first line. Blank ones are among them."""
    if split == "file":
        yield 1, joined(lines, origin)
    elif split == "line":
        yield from ((number, line.removesuffix("\n")) for number, line in enumerate(lines, 1))
    else:
        for _, paragraph in groupby(enumerate(lines, 1), key=lambda pair: pair[1].isspace()):
            numbered = iter(paragraph)
            number, first = next(numbered)
            text = joined(chain([first], (line for _, line in numbered)), f"{origin}, line {number}: the paragraph")
            yield number, text.removesuffix("\n")
