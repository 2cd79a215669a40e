"""The rows of JSON and JSON Lines, read as a stream."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

from modeling.errors import ModelingError
from modeling.evaluation.data.conversations import are_turns
from modeling.evaluation.data.text_files import MAX_CHARACTERS, too_long
from modeling.user_files import unambiguous_object

_SPACE = re.compile(r"[\s\ufeff]*")
_WRAPPER = re.compile(
    r'\{\s*(?:"[^"\\]*"\s*:\s*(?:"[^"\\]*"|[\w.+-]+)\s*,\s*)*"(?:data|examples|rows|items)"\s*:\s*\[(?=\s*\{)'
)
_LONG = 1 << 20
_LINE_END, _AFTER_INDENTED = re.compile(r"\n"), re.compile(r"\n(?=[^\s\]}])")


class _InvalidJson(ModelingError):
    pass


def json_rows(origin: str, pieces: Iterator[str]) -> Iterator[tuple[str, Any]]:
    """Rows with their places: values that follow each other, the items of one list, or the rows in one object.

    Of values that follow each other, one that is not valid JSON is given as its `ModelingError`.
    """
    scanner = _Scanner(origin, pieces)
    if scanner.skip("["):
        yield from _list_items(scanner)
        if scanner.peek():
            raise scanner.error("an example must be an object or a text, but a list ends before this")
    elif scanner.skip_long_wrapper():
        yield from ((f"item {number}", row) for number, (_, row) in enumerate(_list_items(scanner), 1))
    elif scanner.peek():
        first = scanner.value_or_error()
        if not scanner.peek() and (rows := _rows_within(first[1])) is not None:
            yield from ((f"item {number}", row) for number, row in enumerate(rows, 1))
            return
        yield first
        while scanner.peek():
            if scanner.skip(","):  # As in rows that were cut out of a list.
                continue
            yield scanner.value_or_error()


def _list_items(scanner: "_Scanner") -> Iterator[tuple[str, Any]]:
    while scanner.peek() not in ("]", ""):
        yield scanner.value()
        if not scanner.skip(","):
            break
    if not scanner.skip("]"):
        raise scanner.error("this is not valid JSON: a comma or the list's closing ] is missing")


def _rows_within(whole: Any) -> Sequence[Any] | None:
    """The rows of an object that holds them by column or under a usual key. None if it is one row itself."""
    if not isinstance(whole, dict):
        return None
    lists = {key: value for key, value in whole.items() if isinstance(value, list)}
    by_column = len(lists) == len(whole) > 1 and not any(map(are_turns, lists.values()))
    if by_column and len(set(map(len, lists.values()))) == 1:
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    wrapped = [lists[key] for key in ("data", "examples", "rows", "items") if key in lists]
    return wrapped[0] if len(wrapped) == 1 else None


class _Scanner:
    """Holds only the text of the value that is being read."""

    def __init__(self, origin: str, pieces: Iterator[str]) -> None:
        self._origin, self._pieces = origin, pieces
        self._decoder = json.JSONDecoder(object_pairs_hook=unambiguous_object)
        self._text = ""
        self._offset = 0
        self._line = 1

    def error(self, problem: str) -> ModelingError:
        return _InvalidJson(f"{self._origin}, line {self._line}: {problem}.")

    def peek(self) -> str:
        """The next character that is not whitespace, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._offset).end())  # type: ignore[union-attr]
            if self._offset < len(self._text) or not self._read_on():
                return self._text[self._offset : self._offset + 1]

    def skip(self, character: str) -> bool:
        if present := self.peek() == character:
            self._offset += 1
        return present

    def skip_long_wrapper(self) -> bool:
        """Enter the list of rows in an object that is too long to be a row. What follows the list is not read."""
        while self._text.startswith("{", self._offset) and len(self._text) - self._offset < _LONG:
            with suppress(ValueError, RecursionError):
                self._decoder.raw_decode(self._text, self._offset)
                return False
            if not self._read_on():
                return False
        if wrapper := _WRAPPER.match(self._text, self._offset):
            self._advance(wrapper.end())
        return wrapper is not None

    def value(self) -> tuple[str, Any]:
        """The value that starts at the character which `peek` gave, with its place."""
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._offset)
                break
            except json.JSONDecodeError as error:
                if "\n" not in self._text[error.pos :] and self._read_on():  # The value may just go on.
                    continue
                line = self._line + self._text.count("\n", self._offset, error.pos)
                raise self.error(f"the value that starts here is not valid JSON: {error.msg} (line {line})") from error
            except (ValueError, RecursionError) as error:
                raise self.error(f"the value that starts here is not valid JSON: {error}") from error
        idx = f"line {self._line}"
        self._advance(end)
        return idx, value

    def value_or_error(self) -> tuple[str, Any]:
        """As `value`, but a bad one is passed over: its line, or all the lines of an object that is indented."""
        try:
            return self.value()
        except _InvalidJson as error:
            idx, ending = (
                f"line {self._line}",
                _AFTER_INDENTED if self._text.startswith("{\n ", self._offset) else _LINE_END,
            )
            while not (end := ending.search(self._text, self._offset)) and self._read_on():
                pass
            self._advance(end.end() if end else len(self._text))
            return idx, ModelingError(str(error))

    def _advance(self, offset: int) -> None:
        self._line += self._text.count("\n", self._offset, offset)
        self._offset = offset

    def _read_on(self) -> bool:
        """Double the unread text, so that a long value costs linear time. False at the end of the file."""
        parts = [self._text[self._offset :]]
        size = unread = len(parts[0])
        if unread > MAX_CHARACTERS:
            raise too_long(f"{self._origin}, line {self._line}: the JSON value that starts here")
        while size <= min(2 * unread, MAX_CHARACTERS) and (piece := next(self._pieces, "")):
            parts.append(piece)
            size += len(piece)
        if size > unread:
            self._text, self._offset = "".join(parts), 0
        return size > unread
