"""What one cell of a row holds: nothing, a list or object that was saved as text, or images."""

import ast
import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_QUOTED = r"'(?:[^'\\]|\\.)*+'?" r'|"(?:[^"\\]|\\.)*+"?'
"""A string that is never closed matches too, or else each of its quotes would start another search."""
_ARRAY = re.compile(rf",\s*dtype=(?:{_QUOTED}|\w+)(?=\))|({_QUOTED})|\barray(?=\()")
_ITEM_END = re.compile(rf"({_QUOTED}|[])}}])(\s+(?=['\"{{[(]))?")
_IMAGE_NAME = re.compile(
    r"^(data:image/|\w+://)|\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|p[bgp]m)$", re.IGNORECASE
)
_OTHER_MEDIA = re.compile(r"\.(mp4|avi|mov|mkv|webm|gif|wav|mp3|flac|ogg|m4a)$", re.IGNORECASE)


def json_safe(value: Any) -> Any:
    """A cell as JSON can hold it. What has no text of its own, such as an image, leaves the name of its type."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): json_safe(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(json_safe, value))
    if hasattr(value, "tolist"):
        return json_safe(value.tolist())
    if type(value).__name__ in ("NaTType", "NAType"):  # pandas' missing values
        return None
    has_text = not isinstance(value, bytes) and " at 0x" not in str(value)
    return str(value) if has_text else f"<{type(value).__name__}>"


def is_empty(cell: Any) -> bool:
    return cell is None or cell != cell or cell in ([], {}) or (isinstance(cell, str) and not cell.strip())


def parse_cell(cell: Any, brackets: str = "[{") -> Any:
    """A list or object that was saved into one cell, by a JSON writer or by pandas."""
    if isinstance(cell, str) and cell.startswith(tuple(brackets)):
        for parse in (json.loads, _printed_value):
            try:
                return parse(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell


def _printed_value(text: str) -> Any:
    """numpy prints an array with no commas, and one inside an object as array([...], dtype=...)."""
    text = _ARRAY.sub(lambda match: match[1] or "", text)
    value = ast.literal_eval(_ITEM_END.sub(lambda match: match[1] + "," * bool(match[2]), text))
    return list(value) if isinstance(value, tuple) else value


def lists_texts(value: Any) -> bool:
    """Whether a value lists several answers. Numbers may be among them, but a list of numbers alone is one."""
    texts = value.get("text") if isinstance(value, Mapping) else value
    if not isinstance(texts, list) or not any(isinstance(text, str) for text in texts):
        return False
    return all(isinstance(text, str | int | float) and str(text).strip() for text in texts)


def locate(path: Path, folder: Path) -> Path:
    """Data that was written on Windows parts its folders with backslashes."""
    meant = folder / str(path).replace("\\", "/")
    return meant if os.path.isfile(meant) and not os.path.isfile(folder / path) else folder / path


def listed(cell: Any) -> list[Any]:
    return [] if cell is None else list(cell) if isinstance(cell, list | tuple) else [cell]


def holds_images(cell: Any, folder: Path) -> bool:
    """A column called image may also hold a caption or a flag."""
    return any(
        bool(_IMAGE_NAME.search(item.strip()) or os.path.isfile(folder / item))
        if isinstance(item, str)
        else _is_stored(item)
        for item in listed(cell)
    )


def names_image_file(cell: Any, folder: Path) -> bool:
    names = (item for item in listed(cell) if isinstance(item, str) and _IMAGE_NAME.search(item))
    return any(os.path.isfile(locate(Path(name), folder)) for name in names)


def holds_other_media(cell: Any) -> bool:
    return any(_OTHER_MEDIA.search(item) if isinstance(item, str) else _is_stored(item) for item in listed(cell))


def _is_stored(value: Any) -> bool:
    return not isinstance(value, int | float | None)
