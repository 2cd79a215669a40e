"""The images of examples, in TRL's and LLaMA-Factory's layouts, brought to their places in the messages."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from modeling.api.images.files import is_image_part, open_image, plain_source, source_of
from modeling.errors import ModelingError
from modeling.evaluation.conversations import Turns

TAG = "<image>"
"""LLaMA-Factory's placeholder in a message's text."""
THUMBNAIL = 160
_IMAGE_NAME = re.compile(
    r"^(data:image/|\w+://)|\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|heic|p[bgp]m)$", re.IGNORECASE
)
_OTHER_MEDIA = re.compile(r"\.(mp4|avi|mov|mkv|webm|gif|wav|mp3|flac|ogg|m4a)$", re.IGNORECASE)


class Picture(dict[str, Any]):
    """An image part of a message. Once checked, it is known by its content, which is what `repr` shows."""

    def __init__(self, given: Any, folder: Path) -> None:
        source = plain_source(given)
        super().__init__(type="image", image=_located(source, folder) if isinstance(source, Path) else source)
        stored = given.get("path") if isinstance(given, Mapping) else getattr(given, "filename", None)
        self.name, self.digest = str(source if isinstance(source, Path) else stored or "(in the data)"), ""

    def check(self) -> str:
        """Returns its digest."""
        image = open_image(self["image"])
        return hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest()

    def thumbnail(self) -> str | None:
        """As a data URL, or None if the file is gone."""
        try:
            image, saved = open_image(self["image"]), io.BytesIO()
        except ModelingError:
            return None
        image.thumbnail((THUMBNAIL, THUMBNAIL))
        image.save(saved, "JPEG", quality=85)
        return f"data:image/jpeg;base64,{base64.b64encode(saved.getvalue()).decode()}"

    def __repr__(self) -> str:
        return f"<image {self.digest}>"


def _located(path: Path, folder: Path) -> Path:
    """Data that was written on Windows parts its folders with backslashes."""
    meant = folder / str(path).replace("\\", "/")
    return meant if os.path.isfile(meant) and not os.path.isfile(folder / path) else folder / path


def listed(cell: Any) -> list[Any]:
    return [] if cell is None else list(cell) if isinstance(cell, list | tuple) else [cell]


def holds_images(cell: Any, folder: Path) -> bool:
    """A column called image may also hold a caption or a flag."""
    return any(
        bool(_IMAGE_NAME.search(own.strip()) or os.path.isfile(folder / own))
        if isinstance(own, str)
        else _is_stored(own)
        for own in listed(cell)
    )


def names_image_file(cell: Any, folder: Path) -> bool:
    names = (own for own in listed(cell) if isinstance(own, str) and _IMAGE_NAME.search(own))
    return any(os.path.isfile(_located(Path(name), folder)) for name in names)


def holds_other_media(cell: Any) -> bool:
    return any(_OTHER_MEDIA.search(own) if isinstance(own, str) else _is_stored(own) for own in listed(cell))


def _is_stored(value: Any) -> bool:
    return not isinstance(value, int | float | None)


def pictures_of(*conversations: Turns) -> list[Picture]:
    return [part for turns in conversations for part in _parts(turns) if isinstance(part, Picture)]


def _parts(turns: Turns) -> Iterator[Any]:
    return (part for m in turns if isinstance(m.get("content"), list) for part in m["content"])


def has_image_parts(turns: Turns) -> bool:
    return any(map(is_image_part, _parts(turns)))


def as_parts(turns: Iterable[Mapping[str, Any]]) -> Turns:
    """As TRL hands the messages of a data set with images to the chat template."""
    return tuple({**m, "content": [_text(m["content"])]} if isinstance(m.get("content"), str) else m for m in turns)


def _text(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _cut_at_tags(content: Any) -> Any:
    if not isinstance(content, str) or TAG not in content:
        return content
    return [{"type": "image"} if own == TAG else _text(own) for own in re.split(f"({TAG})", content) if own]


def with_pictures(messages: Turns, column: Sequence[Any] | None, folder: Path) -> Turns:
    """The images of a row's `column` go to its placeholders in order, or with none before its first question."""
    turns, images = [dict(message) for message in messages], list(column or ())
    if column is not None and not has_image_parts(messages):
        for message in (message for message in turns if "content" in message):
            message["content"] = _cut_at_tags(message["content"])
        first = next((m for m in turns if m["role"] == "user"), None)
        if images and first and not has_image_parts(tuple(turns)):
            first["content"] = [*[{"type": "image"}] * len(images), _text(first["content"])]
    bare = sum(is_image_part(part) and source_of(part) is None for part in _parts(tuple(turns)))
    if bare != len(images):
        raise ModelingError(f"it has {len(images)} image(s) for {bare} image placeholder(s)")

    def filled(part: Any) -> Any:
        return (
            part
            if not is_image_part(part)
            else Picture(images.pop(0) if (own := source_of(part)) is None else own, folder)
        )

    return tuple(
        m | {"content": [*map(filled, m["content"])]} if isinstance(m.get("content"), list) else m for m in turns
    )
