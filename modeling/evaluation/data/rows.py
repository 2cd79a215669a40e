"""Reads rows from files as people save them, and remembers the line of every row."""

import io
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

from modeling.errors import ModelingError, unknown
from modeling.evaluation.data.columns import column_key
from modeling.evaluation.data.conversations import are_turns
from modeling.evaluation.data.delimited import HEADER_WITHIN, find_header, read_table
from modeling.evaluation.data.hf_datasets import has_stored_images, is_dataset, read_dataset, text_files_of
from modeling.evaluation.data.text_files import COMPRESSED, read_text
from modeling.user_files import unambiguous_object, user_path

Data: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | str]
SPLITS = {"line": r"[^\n]+", "paragraph": r"[^\n]*\S[^\n]*(\n[^\n]*\S[^\n]*)*", "file": r"(?s).+"}
_JSON, _TABLES = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
_SPACE = re.compile(r"[\s\ufeff]*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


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


class Selection(NamedTuple):
    """Which part of a file or data set is read."""

    split: str | None
    subset: str | None
    preferred_splits: Sequence[str]


def make_row(origin: str, place: str, value: Any) -> Row:
    if isinstance(value, str):
        return Row(place, {"text": value}, {"text": value})
    if not isinstance(value, Mapping):
        raise ModelingError(f"{origin}, {place}: an example must be an object or a text, not {value!r:.60}.")
    cells = {column_key(name): cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in value.items()}
    if len(cells) < len(value):
        raise ModelingError(f"{origin}, {place}: two of the names {', '.join(map(str, value))} mean the same column.")
    return Row(place, cells, dict(zip(value, cells.values(), strict=True)))


def read_rows(
    data: Data, is_column: Callable[[str], bool], selection: Selection, notes: list[str]
) -> tuple[str, list[Row]]:
    """The data's name and its rows. `is_column` knows a header by its keys. What was assumed is added to `notes`."""
    split, subset, preferred = selection
    values: Iterable[Any]
    folder = Path()
    if isinstance(data, str | os.PathLike):
        origin, path = os.fspath(data), user_path(data)
        if is_dataset(data, path):
            if files := text_files_of(path, subset, split, preferred, notes):
                rows = ((file, row) for file in files for row in _file_rows(file, is_column, None, notes))
                return origin, [
                    row._replace(place=f"{file.name}, {row.place}", folder=file.parent) for file, row in rows
                ]
            values = read_dataset(path, subset, split, preferred, notes)
            folder = path if path.is_dir() else path.parent
        elif subset is None:
            return origin, [row._replace(folder=path.parent) for row in _file_rows(path, is_column, split, notes)]
        else:
            raise ModelingError(f"subset applies to a data set on the hub, which {origin} is not.")
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes | io.IOBase) and not (split or subset):
        # Iterating over a pandas DataFrame would give the names of its columns.
        origin, values = "The data", cast(Any, data).to_dict("records") if hasattr(data, "iterrows") else data
        if has_stored_images(data):
            values = cast(Any, data).to_list()  # Iterating would decode every image, and hold them all.
    else:
        raise ModelingError("The data must be a path or a hub id, or a list of examples without split= and subset=.")
    flat = hasattr(data, "iterrows")
    return origin, [
        make_row(origin, f"item {i}", row)._replace(flat=flat, folder=folder) for i, row in enumerate(values, 1)
    ]


def _file_rows(path: Path, is_column: Callable[[str], bool], split: str | None, notes: list[str]) -> list[Row]:
    if path.suffix.lower() in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ModelingError(f"{path} is a workbook. Save it as CSV.")
    text = read_text(path, notes)
    suffix = (Path(path.stem) if path.suffix.lower() in COMPRESSED else path).suffix.lower()
    if split is not None and suffix in (*_JSON, *_TABLES):
        raise ModelingError(f"split applies to plain text and to data sets, and {path} is neither.")
    if split is not None and split not in SPLITS:
        raise unknown("split", split, SPLITS)
    if split is None and (suffix in _JSON or re.match(r'\s*(\{\s*"|\[\s*[{"])', text)):
        return [make_row(str(path), place, value) for place, value in _json_values(path, text)]
    header = find_header(text, is_column, suffix) if split is None else None
    if header and (suffix in _TABLES or (header.line == 0 and header.known > 1 and header.heads_rows)):
        table = read_table(path, text, header, notes)
        return [make_row(str(path), f"line {line}", cells)._replace(flat=True) for line, cells in table]
    if suffix in _TABLES:
        raise ModelingError(
            f"{path} has no header with a known column, such as text, question, choices or answer, in its first "
            f"{HEADER_WITHIN} lines. Add one, or name your columns with columns= (--column)."
        )
    lines, pieces = _Lines(text), re.finditer(SPLITS[split or "line"], text)
    return [make_row(str(path), lines.at(piece.start()), piece[0]) for piece in pieces if piece[0].strip()]


class _Lines:
    """Line numbers for rising offsets."""

    def __init__(self, text: str) -> None:
        self._text, self._offset, self._line = text, 0, 1

    def at(self, offset: int) -> str:
        self._line, self._offset = self._line + self._text.count("\n", self._offset, offset), offset
        return f"line {self._line}"


def _scan(path: Path, text: str, start: int, end: int, gap: re.Pattern[str]) -> Iterator[tuple[str, Any]]:
    lines, decoder = _Lines(text), json.JSONDecoder(object_pairs_hook=unambiguous_object)
    while (skipped := gap.match(text, start)) and (start := skipped.end()) < end:
        place = lines.at(start)
        try:
            value, start = decoder.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise ModelingError(f"{path}, {place}: the value that starts here is not valid JSON: {error}.") from error
        yield place, value


def _json_values(path: Path, text: str) -> Iterable[tuple[str, Any]]:
    values = list(_scan(path, text, 0, len(text), _SPACE))
    whole = values[0][1] if len(values) == 1 else None
    if isinstance(whole, list):
        return _scan(path, text, text.index("[") + 1, text.rindex("]"), _BETWEEN_ITEMS)
    if isinstance(whole, dict) and whole:
        lists = {key: value for key, value in whole.items() if isinstance(value, list)}
        by_column = len(lists) == len(whole) and not any(map(are_turns, lists.values()))
        if by_column and len(set(map(len, lists.values()))) == 1 and len(lists) > 1:
            rows: Sequence[Any] = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        elif len(wrapped := [lists[key] for key in ("data", "examples", "rows", "items") if key in lists]) == 1:
            rows = wrapped[0]
        else:
            return values
        return [(f"item {number}", row) for number, row in enumerate(rows, 1)]
    return values
