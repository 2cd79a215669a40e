"""From the bytes of a user's file to text with plain line ends, read as a stream."""

import io
import json
import re
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from modeling.errors import ModelingError
from modeling.user_files import refuse_lfs_pointer

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")
MAX_CHARACTERS = 128 << 20
"""The most in one line, cell, example or JSON value."""
MAX_RATIO, ANY_RATIO_BYTES = 1000, 64 << 20
"""A compressed file may unpack to so many times its size, or else to so many bytes."""
_PIECE = 1 << 16
_UNDECODED = re.compile("[\udc80-\udcff]")
_NOT_WESTERN = re.compile("[^\0-\x7f]{4}|[\udc81\udc8d\udc8f\udc90\udc9d]")


def read_pieces(path: Path, notes: list[str], keeps_bad_lines: bool = False) -> Iterator[str]:
    """The text of a file, a line at a time. A long line comes in several pieces.

    With `keeps_bad_lines`, bytes that are not text become lone surrogates, which no model is given.
    """
    decode = partial(_decoded, origin=str(path), notes=notes, keeps_bad_lines=keeps_bad_lines)
    try:
        if path.is_file():
            refuse_lfs_pointer(path)
        with path.open("rb") as file:
            if path.suffix.lower() in COMPRESSED:
                yield from _unpacked_pieces(path, file, decode)
            else:
                yield from decode(file)
    except OSError as error:
        raise ModelingError(f"{path} cannot be read: {error.strerror}.") from error


def read_text(path: Path, notes: list[str]) -> str:
    return joined(read_pieces(path, notes), str(path))


def decode_text(content: bytes, origin: str, notes: list[str]) -> str:
    return joined(_decoded(io.BytesIO(content), origin, notes), origin)


def too_long(what: str) -> ModelingError:
    return ModelingError(f"{what} is longer than the limit of {MAX_CHARACTERS:,} characters.")


def joined(pieces: Iterable[str], what: str) -> str:
    text = io.StringIO()
    for piece in pieces:
        if text.tell() + text.write(piece) > MAX_CHARACTERS:
            raise too_long(what)
    return text.getvalue()


def whole_lines(pieces: Iterable[str], origin: str) -> Iterator[str]:
    """The lines that `pieces` make, each with its line end."""
    remaining = iter(pieces)

    def to_line_end(piece: str) -> Iterator[str]:
        yield piece
        while not piece.endswith("\n") and (piece := next(remaining, "")):
            yield piece

    for number, piece in enumerate(remaining, 1):
        yield piece if piece.endswith("\n") else joined(to_line_end(piece), f"{origin}, line {number}")


def _unpacked_pieces(path: Path, file: Any, decode: Callable[[Any], Iterator[str]]) -> Iterator[str]:
    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    if (codec := infer_compression(path.name)) is None:
        raise ModelingError(f"{path} needs the package {'lz4' if path.suffix == '.lz4' else 'zstandard'}.")
    allowed = max(MAX_RATIO * path.stat().st_size, ANY_RATIO_BYTES)
    try:
        if codec == "zip" and len(names := zipfile.ZipFile(file).namelist()) != 1:
            raise ValueError(f"it holds {len(names)} files, not one")
        with ExitStack() as stack:
            if allowed <= 4 * ANY_RATIO_BYTES:  # A small file is measured first, since its rows would take far longer.
                trial = _Limited(compr[codec](stack.enter_context(path.open("rb")), mode="rb"), allowed)
                while trial.read(1 << 20):
                    pass
            file.seek(0)
            yield from decode(_Limited(stack.enter_context(compr[codec](file, mode="rb")), allowed))
    except ModelingError:
        raise
    except Exception as error:  # each codec has errors of its own
        raise ModelingError(f"{path} cannot be unpacked: {error}.") from error


class _Limited(io.RawIOBase):
    """Reads at most `allowed` bytes from a file that is being unpacked."""

    def __init__(self, file: Any, allowed: int) -> None:
        self._file, self._left = file, allowed

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(len(buffer))
        self._left -= len(content)
        if self._left < 0:
            raise ValueError(f"it grows to over {MAX_RATIO:,} times its size. If that is meant, unpack it first")
        buffer[: len(content)] = content
        return len(content)


def _decoded(file: Any, origin: str, notes: list[str], keeps_bad_lines: bool = False) -> Iterator[str]:
    """Unicode in any encoding, or else Windows-1252 with a note."""
    file = file if hasattr(file, "peek") else io.BufferedReader(file)
    encoding = json.detect_encoding(file.peek(4)[:4])
    text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="\n")
    line, has_unicode, has_western = 1, False, False
    try:
        while piece := text.readline(_PIECE):
            while piece.endswith("\r") and len(piece) < 2 * _PIECE and (following := text.read(1)):
                piece += following
            may_keep = keeps_bad_lines and line > 1 and encoding.startswith("utf-8")
            if "\0" in piece:
                if not may_keep:
                    raise ModelingError(f"{origin}, line {line}: this is not text, since it holds a zero byte.")
                piece = _kept(piece.replace("\0", "\udc00"), origin, line, notes)
            elif not piece.isascii():
                has_unicode |= not _UNDECODED.sub("", piece).isascii()
                if may_keep and _UNDECODED.search(piece) and (has_unicode or _NOT_WESTERN.search(piece)):
                    piece = _kept(piece, origin, line, notes)
                elif _UNDECODED.search(piece):
                    piece = _as_western(piece, origin, None if has_western else notes)
                    has_western = True
                if has_western and (has_unicode or encoding != "utf-8") and not may_keep:
                    raise UnicodeError
            piece = piece.lstrip("\ufeff") if line == 1 else piece
            for part in _plain_lines(piece) if "\r" in piece else [piece]:
                line += part.endswith("\n")
                if part := part.removesuffix("\x1a"):
                    yield part
    except UnicodeError:
        raise ModelingError(f"{origin}, line {line}: this is not utf-8. Save the file as UTF-8.") from None


def _kept(piece: str, origin: str, line: int, notes: list[str]) -> str:
    note = "this line, and perhaps later ones, holds bytes that are not UTF-8 text. Such a prompt gets an error."
    if not any(earlier.endswith(note) for earlier in notes):
        notes.append(f"{origin}, line {line}: {note}")
    return piece


def _plain_lines(piece: str) -> list[str]:
    piece = piece[:-1].rstrip("\r") + "\n" if piece.endswith("\n") else piece
    return re.findall(r"[^\n]*\n|[^\n]+", piece.replace("\r", "\n"))


def _as_western(piece: str, origin: str, notes: list[str] | None) -> str:
    """Nearly any bytes decode as Windows-1252. GBK or Cyrillic, which would be garbled, show by their long runs."""
    content = piece.encode(errors="surrogateescape")
    if re.search(rb"[\x80-\xff]{4}", content):
        raise UnicodeError
    if notes is not None:
        notes.append(f"{origin} is not UTF-8, and was read as Windows-1252. If it is not that, save it as UTF-8.")
    return content.decode("cp1252")
