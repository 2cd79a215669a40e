"""Paths, text and JSON as users hand them over."""

import json
import os
from pathlib import Path
from typing import Any

from modeling.errors import ModelingError

MAX_JSON_BYTES = 64 << 20


def cache_folder(name: str) -> Path:
    """A place in the user's cache for what can be computed again."""
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "modeling", name)


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise ModelingError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def text_encoding(path: Path) -> str:
    """UTF-8, unless the first bytes say otherwise."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def unambiguous_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Without it, the last of two values for a key silently wins."""
    content = dict(pairs)
    for key, value in pairs if len(content) < len(pairs) else ():
        if value is not content[key] and value != content[key]:
            raise ValueError(f"the key {key!r:.60} is given twice, as {value!r:.60} and as {content[key]!r:.60}")
    return content


def read_json_value(path: Path, most_bytes: int = MAX_JSON_BYTES) -> Any:
    """A JSON file's content, in any Unicode encoding, with or without a byte order mark."""
    try:
        refuse_lfs_pointer(path)
        if path.stat().st_size > most_bytes:
            raise ModelingError(f"{path} is larger than the limit of {most_bytes >> 20} MiB for a JSON file.")
        return json.loads(path.read_bytes(), object_pairs_hook=unambiguous_object)
    except OSError as error:
        raise ModelingError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelingError(f"{path} is not valid JSON: {error}.") from error


def read_json(path: Path, most_bytes: int = MAX_JSON_BYTES) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path, most_bytes), dict):
        raise ModelingError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def user_path(name: str | os.PathLike[str]) -> Path:
    """`name` with ~ expanded. A ~ that names no user stays, and the path is then simply not found."""
    return Path(os.path.expanduser(name))


def list_folder(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError as error:
        raise ModelingError(f"{folder} cannot be read: {error.strerror}.") from error
