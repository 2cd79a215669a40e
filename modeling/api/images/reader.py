"""From the images in messages, through the processor, to what the engine takes."""

import re
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modeling.api.images.files import identity, is_image_part, open_image, plain_source, source_of
from modeling.api.images.whole_prompt import run_on_prompt
from modeling.arrays import Array
from modeling.engine.multimodal.encoder import ImageEncoder
from modeling.engine.multimodal.prompt import Image, digest_of
from modeling.errors import ModelingError
from modeling.layers.vision import Pixels

KEPT_BYTES = 2 << 30
"""A call keeps so many of its processed images on the host. It processes the others again when their turn comes."""
_ANY_TEXT = "Any text."


class _Prompt(NamedTuple):
    """A rendered conversation with its images, for a processor that must see them together."""

    text: str
    sources: list[Any]

    def __str__(self) -> str:
        return f"One of {self.sources}"


class _Processed(NamedTuple):
    text: str
    """What takes the place of the image's marker in the rendered conversation, or of a whole `_Prompt`."""
    pixels: list[Pixels]
    digests: list[bytes]


def image_parts(messages: Any, what: str) -> list[Mapping[str, Any]]:
    turns = [m for m in messages if isinstance(m, Mapping)] if isinstance(messages, list | tuple) else []
    if any(isinstance(m.get("images"), list | tuple) and m["images"] for m in turns):  # Ollama's form.
        raise ModelingError(
            f'{what} has a message with the key "images", which is not read. Put each image in its content, as '
            '{"type": "image", "image": ...}.'
        )
    contents = (m.get("content") for m in turns)
    return [
        part
        for content in contents
        if isinstance(content, list | tuple)
        for part in content
        if is_image_part(part, what)
    ]


def as_image(encoder: ImageEncoder, pixels: Pixels, digest: bytes, load: Callable[[], Mapping[str, Tensor]]) -> Image:
    key, token_id = encoder.key_for(digest), encoder.vision.token_id
    return Image(key, digest, token_id, pixels.tokens, pixels.grid, pixels.tiles, load)


def rename_pixel_values(inputs: MutableMapping[str, Any]) -> None:
    """The processors of Fuyu and Video-LLaVA have their own names for them."""
    for name in ("image_patches", "pixel_values_images"):
        if inputs.get("pixel_values") is None and name in inputs:
            inputs["pixel_values"] = inputs.pop(name)


def _source(part: Mapping[str, Any]) -> Any:
    if (source := source_of(part)) is None:
        raise ModelingError('it is only a placeholder. Add "image": a path or a PIL image')
    return plain_source(source)


@contextmanager
def _naming(what: str) -> Iterator[None]:
    try:
        yield
    except ModelingError as error:
        raise ModelingError(f"{what}: {str(error).removesuffix('.')}.") from error


@contextmanager
def _processing() -> Iterator[None]:
    try:
        yield
    except (ArithmeticError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ModelingError(f"the processor rejects it: {error}") from error


class ImageReader:
    """Reads the images of one call. Each distinct image is opened and processed once."""

    def __init__(self, encoder: ImageEncoder, processor: Callable[[], Any]) -> None:
        self._encoder, self._make_processor, self._kept_bytes = encoder, processor, 0
        self._read: dict[Hashable, tuple[Any, str, list[Image]]] = {}

    @cached_property
    def _processor(self) -> Any:
        return self._make_processor()

    @cached_property
    def _reprocess(self) -> Callable[[Hashable], _Processed]:
        """Processes an image that was not kept. The tiles of one image are asked for one after another."""
        return lru_cache(2)(lambda key: self._process(self._read[key][0]))

    @cached_property
    def opening(self) -> str:
        """What the processor puts before a conversation that has no images, such as Janus's system prompt."""
        if self._encoder.vision.reads_prompt and not self._encoder.refusals:
            with suppress(ModelingError), _processing():  # Text needs no processor, and some take none without images.
                return run_on_prompt(self._processor, _ANY_TEXT, [])[0].rpartition(_ANY_TEXT)[0]
        return ""

    def prepare(self, conversations: Iterable[Any]) -> None:
        """Process the images of `conversations` ahead of `expand`, on every core. Errors are left for `expand`."""
        if self._encoder.vision.reads_prompt:
            return
        sources: dict[Hashable, Any] = {}
        with suppress(ModelingError):
            for part in (part for messages in conversations for part in image_parts(messages, "")):
                source = plain_source(source_of(part))
                sources.setdefault(identity(source), source)
        new = [item for item in sources.items() if item[0] not in self._read]
        count = torch.get_num_threads()
        if len(new) > 1 and count > 1 and self._processor:
            with ThreadPoolExecutor(count) as threads, suppress(ModelingError):
                for start in range(0, len(new), 4 * count):
                    keys, batch = zip(*new[start : start + 4 * count], strict=True)
                    for key, source, processed in zip(keys, batch, threads.map(self._process, batch), strict=True):
                        self._keep(key, source, processed)

    def expand(self, text: str, parts: Sequence[Mapping[str, Any]], what: str) -> tuple[str, list[Image]]:
        """A rendered conversation as the processor expands it, and its images."""
        if self._encoder.vision.reads_prompt:
            return self._expand_whole(text, parts, what)
        pieces, images = text.split(self._processor.image_token), []
        if len(pieces) - 1 != len(parts):
            raise ModelingError(
                f"{what} has {len(parts)} image(s), but the chat template and the text give {len(pieces) - 1} of the "
                f"placeholder {self._processor.image_token!r}."
            )
        for number, part in enumerate(parts, 1):
            with _naming(f"Image {number} of {what}"):
                if (key := identity(source := _source(part))) not in self._read:
                    self._keep(key, source, self._process(source))
            _, expansion, tiles = self._read[key]
            pieces[number] = expansion + pieces[number]
            images += tiles
        return "".join(pieces), images

    def _expand_whole(self, text: str, parts: Sequence[Mapping[str, Any]], what: str) -> tuple[str, list[Image]]:
        prompt, key, pictures = _Prompt(text, []), list[Hashable]([text]), []
        for number, part in enumerate(parts, 1):
            with _naming(f"Image {number} of {what}"):
                prompt.sources.append(source := _source(part))
                key.append(identity(source))
                pictures.append(open_image(source))
        if tuple(key) not in self._read:
            with _naming(f"The images of {what}"):
                self._keep(tuple(key), prompt, self._process_whole(text, pictures))
        return self._read[tuple(key)][1:]

    def _process_whole(self, text: str, pictures: list[Any]) -> _Processed:
        vision = self._encoder.vision
        with _processing():
            expanded, inputs = run_on_prompt(self._processor, text, pictures)
            rename_pixel_values(inputs)
            tensors = {name: torch.as_tensor(inputs[name]) for name in vision.inputs if inputs.get(name) is not None}
            pixels = vision.split_prompts(tensors, np.asarray(inputs["input_ids"]) == vision.token_id)
        return _Processed(expanded, pixels, [*map(digest_of, pixels)])

    def _keep(self, key: Hashable, source: Any, processed: _Processed) -> None:
        self._kept_bytes += sum(tensor.nbytes for pixels in processed.pixels for tensor in pixels.inputs.values())
        images = [
            as_image(
                self._encoder,
                pixels,
                digest,
                partial(dict, pixels.inputs) if self._kept_bytes <= KEPT_BYTES else partial(self._load, key, digest),
            )
            for pixels, digest in zip(processed.pixels, processed.digests, strict=True)
        ]
        self._read[key] = source, processed.text, images

    def _load(self, key: Hashable, digest: bytes) -> Mapping[str, Tensor]:
        if digest not in (processed := self._reprocess(key)).digests:
            raise ModelingError(f"{self._read[key][0]!s:.200} was changed while the call was running.")
        return processed.pixels[processed.digests.index(digest)].inputs

    def _process(self, source: Any) -> _Processed:
        if isinstance(source, _Prompt):
            return self._process_whole(source.text, [*map(open_image, source.sources)])
        image, processor, vision = open_image(source), self._processor, self._encoder.vision
        options = {"return_tensors": "pt", "add_special_tokens": False, "return_text_replacement_offsets": True}
        with _processing():
            inputs = processor(text=[processor.image_token], images=[[image]], **options)
            pixels = vision.split({name: torch.as_tensor(inputs[name]) for name in vision.inputs if name in inputs})
        spans = inputs.get("text_replacement_offsets")
        return _Processed(
            spans[0][0]["replacement"] if spans else processor.image_token, pixels, [*map(digest_of, pixels)]
        )


def ids_with_placeholders(tokenizer: Any, text: str, token_id: int) -> Array:
    """The ids of an expanded text. Each run of placeholders is tokenised as one, which is far quicker."""
    if not (placeholder := tokenizer.convert_ids_to_tokens(token_id)):
        raise ModelingError(f"The config's image token, {token_id}, is not in the tokenizer.")
    pieces = re.split(f"((?:{re.escape(placeholder)})+)", text)
    ids = np.array(tokenizer(placeholder.join(pieces[::2]), add_special_tokens=False, verbose=False)["input_ids"])
    repeats = np.ones_like(ids)
    runs = [len(run) // len(placeholder) for run in pieces[1::2]]
    if (ids == token_id).sum() == len(runs):
        repeats[ids == token_id] = runs
    return ids.repeat(repeats)


def with_keys(ids: Array, images: Sequence[Image], what: str) -> Array:
    """`ids` with each image's key in place of its placeholder tokens."""
    indices = np.flatnonzero(ids == images[0].token_id)
    counts = [image.tokens for image in images]
    if len(indices) != sum(counts):
        raise ModelingError(
            f"{what} has {len(indices)} image placeholders, but the vision tower makes {sum(counts)} tokens of its "
            "images. The processor's settings must be those of the model."
        )
    keyed = ids.astype(np.int32)
    keyed[indices] = np.repeat([image.key for image in images], counts)
    return keyed
