"""Reads JSON Lines, JSON, CSV and plain text as people save them, and remembers the line of every row."""

import csv
import io
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from modeling.errors import ModelingError, unknown
from modeling.evaluation.decoding import read_text
from modeling.user_files import unambiguous_object

SPLITS = {"line": r"[^\n]+", "paragraph": r"[^\n]*\S[^\n]*(\n[^\n]*\S[^\n]*)*", "file": r"(?s).+"}
_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 30
_SPACE = re.compile(r"[\s\ufeff]*")
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class Row(NamedTuple):
    place: str
    """Such as "line 7"."""
    cells: dict[str, Any]
    """By `column_key`."""


def column_key(name: object) -> str:
    """A column's name without case, spaces, dashes and underscores."""
    return re.sub(r"[\W_]+", "", str(name).casefold())


def make_row(origin: str, place: str, value: Any) -> Row:
    if isinstance(value, str):
        return Row(place, {"text": value})
    if not isinstance(value, Mapping):
        raise ModelingError(f"{origin}, {place}: an example must be an object or a text, not {value!r:.60}.")
    cells = {column_key(name): cell.tolist() if hasattr(cell, "tolist") else cell for name, cell in value.items()}
    if len(cells) < len(value):
        raise ModelingError(f"{origin}, {place}: two of the names {', '.join(map(str, value))} mean the same column.")
    return Row(place, cells)


def read_rows(path: Path, is_column: Callable[[str], bool], split: str | None, notes: list[str]) -> list[Row]:
    """`is_column` knows a header by its keys. What had to be assumed is added to `notes`."""
    text, suffix = read_text(path, notes), path.suffix.lower()
    if split is not None and split not in SPLITS:
        raise unknown("split", split, SPLITS)
    looks_like_json = re.match(r'\s*(\{\s*"|\[\s*[{"])', text) is not None
    if split is None and (suffix in (".json", ".jsonl", ".ndjson") or looks_like_json):
        return [make_row(str(path), place, value) for place, value in _json_values(path, text)]
    if suffix in (".csv", ".tsv", ".json", ".jsonl", ".ndjson") and split is not None:
        raise ModelingError(f"split applies to plain text, which {path} is not.")
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    header = _find_header(text, is_column, suffix) if split is None else None
    if suffix in (".csv", ".tsv") or (header and header.line == 0 and header.known > 1):
        if header is None:
            raise ModelingError(
                f"{path} has no header with a known column, such as text, question, choices or answer, in its first "
                f"{_HEADER_WITHIN} lines. Add one, or name your columns with columns= (--column)."
            )
        return _csv_table(path, text, header, notes)
    lines, pieces = _Lines(text), re.finditer(SPLITS[split or "line"], text)
    return [Row(lines.at(piece.start()), {"text": piece[0]}) for piece in pieces if piece[0].strip()]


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
        if len(lists) == len(whole) and len(set(map(len, lists.values()))) == 1 and len(lists) > 1:
            rows: Sequence[Any] = [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        elif len(wrapped := [lists[key] for key in ("data", "examples", "rows", "items") if key in lists]) == 1:
            rows = wrapped[0]
        else:
            return values
        return [(f"item {number}", row) for number, row in enumerate(rows, 1)]
    return values


class _Header(NamedTuple):
    known: int
    line: int
    delimiter: str


def _find_header(text: str, is_column: Callable[[str], bool], suffix: str) -> _Header | None:
    """The line and delimiter that give the most known columns. Whatever is above it is a title."""
    found = []
    for number, line in enumerate(text.split("\n", _HEADER_WITHIN)[:_HEADER_WITHIN]):
        for delimiter in "\t" + _DELIMITERS if suffix == ".tsv" else _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            found.append(_Header(sum(map(is_column, set(map(column_key, cells)))), number, delimiter))
    best = max(found, key=lambda header: header.known)
    return best if best.known else None


def _csv_table(path: Path, text: str, header: _Header, notes: list[str]) -> list[Row]:
    """The header of a single column shows no delimiter. A spreadsheet that uses semicolons leaves commas unquoted."""
    try:
        return list(_csv_rows(path, text, header))
    except ModelingError:
        if any(mark in text.split("\n", header.line + 1)[header.line] for mark in _DELIMITERS):
            raise
        rows = list(_csv_rows(path, text, header._replace(delimiter=";")))
        notes.append(f"{path} has one column, so each {header.delimiter!r} was read as part of the text.")
        return rows


def _csv_rows(path: Path, text: str, header: _Header) -> Iterator[Row]:
    body = io.StringIO(text.split("\n", header.line)[-1])
    reader = csv.reader(body, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    names: list[str] = []
    while True:
        place = f"line {header.line + reader.line_num + 1}"
        try:
            cells = [cell.strip() for cell in next(reader)]
        except StopIteration:
            return
        except csv.Error as error:
            raise ModelingError(f"{path}, {place}: the row that starts here has a stray quote ({error}).") from error
        keys = list(map(column_key, cells))
        if not names:
            names = keys[: max((i for i, key in enumerate(keys, 1) if key), default=0)]
            if twice := [name for name in names if name and names.count(name) > 1]:
                raise ModelingError(f"{path}, {place}: the header has the column {twice[0]!r} twice.")
        elif any(cells[len(names) :]):
            raise ModelingError(
                f"{path}, {place}: {len(cells)} cells under a header of {len(names)}. "
                f"Put quotes around a cell that holds {header.delimiter!r}."
            )
        elif any(cells) and keys[: len(names)] != names:
            yield Row(place, {name: cell for name, cell in zip(names, cells + [""] * len(names), strict=False) if name})
