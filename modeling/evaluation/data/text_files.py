"""From the bytes of a user's file to text with plain line ends."""

import json
import re
from pathlib import Path

from modeling.errors import ModelingError
from modeling.user_files import refuse_lfs_pointer

COMPRESSED = (".gz", ".bz2", ".xz", ".zst", ".lz4", ".zip")


def read_text(path: Path, notes: list[str]) -> str:
    try:
        if path.is_file():
            refuse_lfs_pointer(path)
        content = _unpacked(path) if path.suffix.lower() in COMPRESSED else path.read_bytes()
    except OSError as error:
        raise ModelingError(f"{path} cannot be read: {error.strerror}.") from error
    return decode_text(content, str(path), notes)


def _unpacked(path: Path) -> bytes:
    import zipfile

    from fsspec.compression import compr
    from fsspec.utils import infer_compression

    if (codec := infer_compression(path.name)) is None:
        raise ModelingError(f"{path} needs the package {'lz4' if path.suffix == '.lz4' else 'zstandard'}.")
    with path.open("rb") as file:
        try:
            if codec == "zip" and len(names := zipfile.ZipFile(file).namelist()) != 1:
                raise ValueError(f"it holds {len(names)} files, not one")
            return compr[codec](file, mode="rb").read()
        except Exception as error:  # each codec has errors of its own
            raise ModelingError(f"{path} cannot be unpacked: {error}.") from error


def decode_text(content: bytes, origin: str, notes: list[str]) -> str:
    """Unicode in any encoding, or else Windows-1252 with a note."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeError:
        # Nearly any bytes decode as Windows-1252. Damaged UTF-8, GBK or Cyrillic would be scored as garbled text.
        text = content.decode("cp1252", errors="replace")
        if "\ufffd" in text or not content.decode(errors="ignore").isascii() or re.search(rb"[\x80-\xff]{4}", content):
            line = content.decode(errors="replace").partition("\ufffd")[0].count("\n") + 1
            raise ModelingError(f"{origin}, line {line}: this is not utf-8. Save the file as UTF-8.") from None
        notes.append(f"{origin} is not UTF-8, and was read as Windows-1252. If it is not that, save it as UTF-8.")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise ModelingError(f"{origin}, line {line}: this is not text, since it holds a zero byte.")
    return re.sub(r"\r+\n|\r", "\n", text).lstrip("\ufeff").removesuffix("\x1a")
