"""From the bytes of a user's file to text with plain line ends."""

import json
import re
from pathlib import Path

from modeling.errors import ModelingError
from modeling.user_files import refuse_lfs_pointer


def read_text(path: Path, notes: list[str]) -> str:
    try:
        if path.is_file():
            refuse_lfs_pointer(path)
        return decode_text(path.read_bytes(), str(path), notes)
    except OSError as error:
        raise ModelingError(f"{path} cannot be read: {error.strerror}.") from error


def decode_text(content: bytes, origin: str, notes: list[str]) -> str:
    """What had to be assumed is added to `notes`."""
    if content.startswith((b"PK\x03\x04", b"PAR1", b"\x1f\x8b", b"\xd0\xcf\x11\xe0")):
        raise ModelingError(f"{origin} is a workbook, Parquet or an archive. Save it as CSV, JSON Lines or plain text.")
    encoding = json.detect_encoding(content)
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        # What Excel saves in western Europe and America. A file with some valid UTF-8 is damaged instead.
        if (
            encoding != "utf-8"
            or not content.decode(errors="ignore").isascii()
            or re.search(rb"[\x80-\xff]{4}", content)
        ):
            line = content[: error.start].count(b"\n") + 1
            raise ModelingError(f"{origin}, line {line}: this is not {encoding}. Save the file as UTF-8.") from error
        text = content.decode("cp1252", "replace")
        notes.append(f"{origin} is not UTF-8, and was read as Windows-1252.")
    if "\0" in text:
        raise ModelingError(f"{origin} is not a text file: it holds zero bytes.")
    return re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").removesuffix("\x1a")
