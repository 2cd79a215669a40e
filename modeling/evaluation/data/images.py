"""The images of examples, in TRL's and LLaMA-Factory's layouts, brought to their places in the messages."""

import base64
import hashlib
import io
import re
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from modeling.api.images.files import identity, is_image_part, open_image, plain_source, source_of
from modeling.errors import ModelingError
from modeling.evaluation.data.cells import locate
from modeling.evaluation.data.conversations import Turns
from modeling.evaluation.data.examples import Example
from modeling.evaluation.spool import batched

TAG = "<image>"
"""LLaMA-Factory's placeholder in a message's text."""
THUMBNAIL = 160


class DataImage(dict[str, Any]):
    """An image part of a message. Once checked, it is known by its content, which is what `repr` shows."""

    def __init__(self, cell: Any, folder: Path) -> None:
        source = plain_source(cell)
        super().__init__(type="image", image=locate(source, folder) if isinstance(source, Path) else source)
        stored = cell.get("path") if isinstance(cell, Mapping) else getattr(cell, "filename", None)
        self.name, self.digest = str(source if isinstance(source, Path) else stored or "(in the data)"), ""

    def check(self) -> str:
        """Open the image, and return the digest of its pixels."""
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
    return [{"type": "image"} if piece == TAG else _text(piece) for piece in re.split(f"({TAG})", content) if piece]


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
        return DataImage(images.pop(0) if (source := source_of(part)) is None else source, folder)

    for message in turns:
        if isinstance(message.get("content"), list):
            message["content"] = [filled(part) if is_image_part(part) else part for part in message["content"]]
    return tuple(turns)


def images_of(example: Example) -> list[DataImage]:
    return [part for part in _parts(example.all_messages) if isinstance(part, DataImage)]


def has_images(example: Example) -> bool:
    return example.images is not None or has_image_parts(example.all_messages)


def _placed(example: Example) -> Example:
    if not has_images(example):
        return example
    if any(map(has_image_parts, example.replies)) or (
        example.images and any(TAG in answer for answer in example.answers)
    ):
        raise ModelingError("an image must come before the answer")
    turns, count = with_pictures(example.opening, example.images, example.folder), len(example.preamble)
    return replace(example, preamble=turns[:count], messages=turns[count:])


def with_images(examples: Iterable[Example], origin: str) -> Iterator[Example]:
    """The examples with their images in their messages. Each image is opened, so that a bad one is found now."""
    with ThreadPoolExecutor() as threads:
        for batch in batched(examples, 1024):
            placed, opened = [], dict[Hashable, Future[str]]()
            try:
                for example in batch:
                    placed.append(_placed(example))
                    for picture in images_of(placed[-1]):
                        if (key := identity(picture["image"])) not in opened:
                            opened[key] = threads.submit(picture.check)
                for example in placed:
                    for picture in images_of(example):
                        picture.digest = opened[identity(picture["image"])].result()
            except ModelingError as error:
                threads.shutdown(cancel_futures=True)
                raise ModelingError(f"{origin}, {example.place}: {str(error).removesuffix('.')}.") from error
            yield from placed
