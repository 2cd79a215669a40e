"""Images as users hand them over: a path, a file's bytes, a data URL or a PIL image. Nothing is ever fetched."""

import base64
import hashlib
import io
import os
import re
from collections.abc import Hashable, Mapping
from typing import Any

from modeling.errors import ModelingError
from modeling.loading.vision.processor import need_extra
from modeling.user_files import refuse_lfs_pointer, user_path

MAX_PIXELS = 64_000_000
MAX_ASPECT_RATIO = 200
"""A processor may scale the short side up, and the long one with it."""
_SOURCE_KEYS = ("image", "path", "url", "image_url", "base64")
_WITHOUT_EFFECT = ("type", "cache_control", "uuid", "id", "index", "mime_type")
_KINDS = {"image_url": "image", "input_audio": "audio", "audio_url": "audio", "video_url": "video"}


def is_image_part(part: Any, what: str = "A message") -> bool:
    """Whether a part of a message's content is an image. Video and audio are refused."""
    if not isinstance(part, Mapping) or not isinstance(kind := part.get("type"), str):
        return False
    if (kind := _KINDS.get(kind, kind)) in ("video", "audio"):
        raise ModelingError(f"{what} holds {kind}, which is not implemented. Only text and images are.")
    return kind == "image"


def source_of(part: Mapping[str, Any]) -> Any:
    """What an image part holds, in transformers' form or OpenAI's. None for a bare placeholder."""
    settings = {**part, **(inner if isinstance(inner := part.get("image_url"), Mapping) else {})}
    for name in settings.keys() - {*_SOURCE_KEYS, *_WITHOUT_EFFECT}:
        if settings[name] not in (None, "", "auto"):
            raise ModelingError(f"the key {name!r} of an image is not implemented. Resize it, or set up lm.processor")
    if not (keys := [key for key in _SOURCE_KEYS if part.get(key) is not None]):
        return None
    key, source = keys[0], part[keys[0]]
    if any(part[other] is not source and part[other] != source for other in keys):
        raise ModelingError(f"an image is given twice, as {' and '.join(keys)}")
    if key == "base64" and isinstance(source, str) and not source.startswith("data:"):
        return f"data:image/*;base64,{source}"
    return source["url"] if isinstance(source, Mapping) and "url" in source else source


def plain_source(source: Any) -> Any:
    """An image as a `Path`, as bytes or as a PIL image."""
    if isinstance(source, Mapping) and source.keys() <= {"bytes", "path"}:  # As `datasets` stores one.
        source = source.get("bytes") or source.get("path")
    if isinstance(source, str) and source.startswith("data:image/"):
        try:
            return base64.b64decode(source.partition(",")[2])
        except ValueError as error:
            raise ModelingError(f"a data URL is not valid base64 ({error})") from error
    if isinstance(source, str) and re.match(r"(?!file:)[a-z][\w+.-]+://", source, re.IGNORECASE):
        raise ModelingError(f"{source!r:.80} is a URL, and those are never fetched. Download it, and give its path")
    if isinstance(source, str | os.PathLike) and (name := os.fspath(source).removeprefix("file://")):
        return user_path(name)
    if isinstance(source, bytes) or hasattr(source, "getexif"):
        return source
    raise ModelingError(f"an image must be a path or a PIL image, not {source!r:.60}")


def identity(source: Any) -> Hashable:
    """A key that is equal for the results of `plain_source` that are the same image within one call."""
    if isinstance(source, bytes):
        return hashlib.sha256(source).digest()
    return str(source) if isinstance(source, os.PathLike) else id(source)


def open_image(source: Any) -> Any:
    """A plain source as transformers' `load_image` gives it: upright, and in RGB."""
    need_extra()
    from PIL import Image
    from transformers.image_utils import load_image

    name = str(source) if isinstance(source, os.PathLike) else "the image"
    try:
        if isinstance(source, Image.Image):
            return load_image(_within_limit(source, name))
        if not isinstance(source, bytes):
            if not source.is_file():
                raise ModelingError(f"there is no file {source}")
            refuse_lfs_pointer(source)
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            return load_image(_within_limit(image, name))
    except ModelingError:
        raise
    except Image.DecompressionBombError as error:
        raise ModelingError(f"{name} has more than the limit of {MAX_PIXELS:,} pixels") from error
    except Image.UnidentifiedImageError as error:
        raise ModelingError(f"{name} is not an image file that Pillow can read") from error
    except Exception as error:  # Pillow's decoders fail in many ways
        raise ModelingError(f"{name} cannot be read; it may be truncated or damaged ({error})") from error


def _within_limit(image: Any, name: str) -> Any:
    if not 0 < image.width * image.height <= MAX_PIXELS:
        raise ModelingError(f"{name} has {image.width} x {image.height} pixels, but the limit is {MAX_PIXELS:,} in all")
    if max(image.size) > MAX_ASPECT_RATIO * min(image.size):
        raise ModelingError(
            f"{name} has {image.width} x {image.height} pixels, past the limit of {MAX_ASPECT_RATIO} to 1"
        )
    return image
