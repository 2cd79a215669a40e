"""CSV and TSV as spreadsheets and people write them: which line is the header, and what a quote means."""

import csv
import io
import re
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from modeling.errors import ModelingError
from modeling.evaluation.data.columns import column_key
from modeling.evaluation.data.text_files import MAX_CHARACTERS, joined
from modeling.evaluation.spool import spooled

HEADER_WITHIN = 30
_LOOK_AHEAD = 10_000
"""How many lines past the wanted rows have a say in what a delimiter or a quote means."""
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


def _records(lines: Iterable[str], delimiter: str, **dialect: Any) -> Iterator[tuple[int, list[str], list[str]]]:
    """The records of a table: the number of each one's first line, counted from 0, its cells and its lines."""
    spanned: list[str] = []

    def remembered() -> Iterator[str]:
        for text in lines:
            spanned.append(text)
            yield text

    reader, line = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True, **dialect), 0
    try:
        for record in reader:
            yield line, [cell.strip() for cell in record], spanned
            line, spanned = reader.line_num, []
    except csv.Error as error:
        raise csv.Error(line, error) from error


def _trimmed(cells: list[str]) -> list[str]:
    return cells[: max((i for i, cell in enumerate(cells, 1) if cell), default=0)]


def find_header(text: str, is_column: Callable[[str], bool], suffix: str) -> Header | None:
    """The first record that names a column, unless it is a title: narrower than a better one that has rows below."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CHARACTERS))
    candidates, starts = [], {}
    for delimiter in dict.fromkeys("\t" * (suffix == ".tsv") + _DELIMITERS):
        first = islice(_records(io.StringIO(text), delimiter), 2 * HEADER_WITHIN)
        records = [(line, _trimmed(cells)) for line, cells, _ in first]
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


def read_table(
    path: Path, lines: Iterator[str], header: Header, wanted: int | None, notes: list[str]
) -> Generator[tuple[int, dict[str, str] | ModelingError], None, None]:
    """The rows below the header, each with its line, counted from 1. About `wanted` of them will be asked for."""
    title = [line.removesuffix("\n") for line in islice(lines, header.line)]
    if header.width > 1 and header.above and header.above[-1] >= header.width:
        ambiguity = f"line {header.line + 1} looks like the header, but the line above it is as wide as a row"
        if sum(width >= header.width for width in header.above) > 1 or header.known < header.width:
            raise ModelingError(
                f"{path}: {ambiguity}. Name your columns with columns= (--column), or remove the title."
            )
        notes.append(f"{path}: {ambiguity}. {title[-1]!r:.60} was taken for a title.")
    if title and title[-1].startswith("```"):  # It was pasted from Markdown.
        lines = io.StringIO(joined(lines, str(path)).rstrip().removesuffix("```"))
    one_column, dialect = header.width == 1, {}
    ahead = spooled(islice(lines, wanted and wanted + _LOOK_AHEAD)) if one_column or header.delimiter == "\t" else []
    if one_column and not any(mark in ahead[0] for mark in _DELIMITERS):
        if not _is_one_column(ahead, header.delimiter):  # A spreadsheet that uses semicolons leaves commas unquoted.
            notes.append(f"{path} has one column, so each {header.delimiter!r} was read as part of the text.")
            header = header._replace(delimiter=";")
    elif header.delimiter == "\t" and _quotes_are_text(ahead):
        notes.append(f"{path} has quotes that enclose no cell, so all its quotes were read as text.")
        dialect = {"quoting": csv.QUOTE_NONE}
    try:
        yield from _rows(path, _records(chain(ahead, lines), header.delimiter, strict=True, **dialect), header, notes)
    except csv.Error as error:
        line, problem = header.line + error.args[0] + 1, error.args[1]
        raise ModelingError(f"{path}, line {line}: the row that starts here has a stray quote ({problem}).") from error


def _is_one_column(lines: Sequence[str], delimiter: str) -> bool:
    try:
        return not any(any(cells[1:]) for _, cells, _ in _records(lines, delimiter, strict=True))
    except csv.Error as error:
        return "end of data" in str(error)  # The lines may end inside a cell.


def _quotes_are_text(lines: Sequence[str]) -> bool:
    """Where every line of a TSV is a whole row, a quote that runs past its line or its cell is text."""
    tabs = lines[0].count("\t")
    if any(line.count("\t") != tabs for line in lines if line.strip()):
        return False
    try:
        return any("\n" in "".join(cells) for _, cells, _ in _records(lines, "\t", strict=True))
    except csv.Error:
        return True


def _rows(
    path: Path, records: Iterator[tuple[int, list[str], list[str]]], header: Header, notes: list[str]
) -> Iterator[tuple[int, dict[str, str] | ModelingError]]:
    _, first, _ = next(records)
    names = _trimmed(list(map(column_key, first)))
    if twice := [name for name, count in Counter(first).items() if name and count > 1]:
        raise ModelingError(f"{path}, line {header.line + 1}: the header has the column {twice[0]!r} twice.")
    noted: set[str] = set()

    def note_once(line: int, note: str) -> None:
        if note not in noted:
            noted.add(note)
            notes.append(f"{path}, line {line}: {note}")

    for start, cells, spanned in records:
        line = header.line + start + 1
        if any(cells[len(names) :]):
            advice = f"Put quotes around a cell that holds {header.delimiter!r}."
            yield (
                line,
                ModelingError(f"{path}, line {line}: {len(cells)} cells under a header of {len(names)}. {advice}"),
            )
            continue
        if len(spanned) > 1:
            like_rows = len(names) > 1 and all(text.count(header.delimiter) == len(names) - 1 for text in spanned)
            # Few programs quote in a TSV, and its rows may leave out their last cells.
            if like_rows or (header.delimiter == "\t" and (len(names) == 1 or any("\t" in cell for cell in cells))):
                note_once(line, "a quoted cell spans lines that look like rows. Is the quote a stray?")
        if len(cells) >= len(names) and all(map(_names_column, cells, names)):
            note_once(line, "rows that repeat the header, from this one on, were left out.")
        elif any(cells) and not (header.delimiter == "|" and re.fullmatch(r"[-:]+", "".join(cells))):
            row = zip(first[: len(names)], cells + [""] * len(names), strict=False)
            yield line, {written: cell for written, cell in row if written}


def _names_column(cell: str, key: str) -> bool:
    return len(cell) < 256 and column_key(cell) == key
