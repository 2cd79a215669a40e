"""CSV and TSV as spreadsheets and people write them: which line is the header, and what a quote means."""

import csv
import io
import re
from collections.abc import Callable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from modeling.errors import ModelingError
from modeling.evaluation.data.columns import column_key

HEADER_WITHIN = 30
_DELIMITERS = ",;\t|"


class Header(NamedTuple):
    line: int
    """Counted from 0."""
    delimiter: str
    known: int
    """How many of its cells name a column that we know."""
    width: int
    above: list[int]
    """The widths of the records before it."""
    heads_rows: bool
    """Whether most of the next records have several cells, as it has."""


def _records(text: str, delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str]]]:
    """The records of a table, each with its first line, counted from 0."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, **dialect), 0
    try:
        for record in reader:
            yield line, [cell.strip() for cell in record]
            line = reader.line_num
    except csv.Error as error:
        raise csv.Error(line, error) from error


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((i for i, cell in enumerate(cells, 1) if cell), default=0)]


def find_header(text: str, is_column: Callable[[str], bool], suffix: str) -> Header | None:
    """The first record that names a column, unless it is a title: narrower than a better one that has rows below."""
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    candidates, starts = [], {}
    for delimiter in dict.fromkeys("\t" * (suffix == ".tsv") + _DELIMITERS):
        records = [(line, _trimmed(cells)) for line, cells in islice(_records(text, delimiter), 2 * HEADER_WITHIN)]
        widths, starts[delimiter] = [len(cells) for _, cells in records], {line for line, _ in records}
        for i, (line, cells) in enumerate(records):
            if line < HEADER_WITHIN and (known := sum(map(is_column, set(map(column_key, cells))))):
                below = [width > 1 for width in widths[i + 1 :] if width]
                candidates.append(Header(line, delimiter, known, len(cells), widths[:i], 2 * sum(below) > len(below)))
    candidates.sort(key=lambda header: (header.line, -header.known))
    best = candidates[0] if candidates else None
    for later in candidates:
        assert best
        wider = later.width > max(later.above, default=0) and later.line in starts[best.delimiter]
        if later.known > best.known and wider and later.heads_rows:
            best = later
    return best


def read_table(path: Path, text: str, header: Header, notes: list[str]) -> list[tuple[int, dict[str, str]]]:
    """The rows below the header, each with its line, counted from 1."""
    *title, body = text.split("\n", header.line)
    if header.width > 1 and header.above and header.above[-1] >= header.width:
        doubt = f"line {header.line + 1} looks like the header, but the line above it is as wide as a row"
        if sum(width >= header.width for width in header.above) > 1 or header.known < header.width:
            raise ModelingError(f"{path}: {doubt}. Name your columns with columns= (--column), or remove the title.")
        notes.append(f"{path}: {doubt}. {title[-1]!r:.60} was taken for a title.")
    if title and title[-1].startswith("```"):  # It was pasted from Markdown.
        body = body.rstrip().removesuffix("```")
    names, *lines = body.split("\n")
    if header.width == 1 and not any(mark in names for mark in _DELIMITERS):
        try:
            return list(_rows(path, body, header, notes))
        except ModelingError:  # A spreadsheet that uses semicolons leaves commas unquoted.
            notes.append(f"{path} has one column, so each {header.delimiter!r} was read as part of the text.")
            return list(_rows(path, body, header._replace(delimiter=";"), notes))
    if header.delimiter == "\t" and all(line.count("\t") == names.count("\t") for line in lines if line.strip()):
        try:  # Every line is a whole row, so a quote that runs past its line or its cell is text.
            unquoted = any("\n" in "".join(cells) for _, cells in _records(body, "\t", strict=True))
        except csv.Error:
            unquoted = True
        if unquoted:
            notes.append(f"{path} has quotes that enclose no cell, so all its quotes were read as text.")
            return list(_rows(path, body, header, notes, quoting=csv.QUOTE_NONE))
    return list(_rows(path, body, header, notes))


def _rows(
    path: Path, body: str, header: Header, notes: list[str], **dialect: Any
) -> Iterator[tuple[int, dict[str, str]]]:
    try:
        (_, first), *records = _records(body, header.delimiter, strict=True, **dialect)
    except csv.Error as error:
        line, problem = header.line + error.args[0] + 1, error.args[1]
        raise ModelingError(f"{path}, line {line}: the row that starts here has a stray quote ({problem}).") from error
    names, lines = _trimmed(list(map(column_key, first))), body.split("\n")
    if twice := [name for name in names if name and names.count(name) > 1]:
        raise ModelingError(f"{path}, line {header.line + 1}: the header has the column {twice[0]!r} twice.")
    repeats, merged = [], []
    for start, cells in records:
        line, spanned = header.line + start + 1, lines[start : start + "".join(cells).count("\n") + 1]
        if any(cells[len(names) :]):
            raise ModelingError(
                f"{path}, line {line}: {len(cells)} cells under a header of {len(names)}. "
                f"Put quotes around a cell that holds {header.delimiter!r}."
            )
        like_rows = len(names) > 1 and all(text.count(header.delimiter) == len(names) - 1 for text in spanned)
        # Few programs quote in a TSV, and its rows may leave out their last cells.
        doubtful = header.delimiter == "\t" and (len(names) == 1 or any("\t" in cell for cell in cells))
        if len(spanned) > 1 and (like_rows or doubtful):
            merged.append(line)
        if list(map(column_key, cells[: len(names)])) == names:
            repeats.append(line)
        elif any(cells) and not (header.delimiter == "|" and re.fullmatch(r"[-:]+", "".join(cells))):
            row = zip(names, first, cells + [""] * len(names), strict=False)
            yield line, {written: cell for name, written, cell in row if name}
    if repeats:
        notes.append(f"{path}: {len(repeats)} row(s) repeat the header and were left out, first at line {repeats[0]}.")
    if merged:
        notes.append(f"{path}, line {merged[0]}: a quoted cell spans lines that look like rows. Is the quote a stray?")
