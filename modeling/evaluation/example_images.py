"""Gives examples their images, and checks every one."""

from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

from modeling.api.images.files import identity
from modeling.errors import ModelingError
from modeling.evaluation.examples import Example
from modeling.evaluation.pictures import TAG, Picture, has_image_parts, pictures_of, with_pictures


def pictures(example: Example) -> list[Picture]:
    return pictures_of(example.preamble, example.messages, *example.replies)


def has_images(example: Example) -> bool:
    return example.images is not None or any(
        map(has_image_parts, (example.preamble, example.messages, *example.replies))
    )


def _placed(example: Example) -> Example:
    if not has_images(example):
        return example
    if any(map(has_image_parts, example.replies)) or (example.images and any(TAG in own for own in example.answers)):
        raise ModelingError("an image must come before the answer")
    turns = (*example.preamble, *(example.messages or [{"role": "user", "content": example.prompt}]))
    turns, count = with_pictures(turns, example.images, example.folder), len(example.preamble)
    return replace(example, preamble=turns[:count], messages=turns[count:])


def with_images(examples: Sequence[Example], origin: str) -> list[Example]:
    """With their images in their messages. Each distinct one is opened, so that a bad one is found now."""
    placed, opened, example = [], dict[Hashable, Future[str]](), None
    with ThreadPoolExecutor() as threads:
        try:
            for example in examples:
                placed.append(_placed(example))
                for own in pictures(placed[-1]):
                    if (key := identity(own["image"])) not in opened:
                        opened[key] = threads.submit(own.check)
            for example in placed:
                for own in pictures(example):
                    own.digest = opened[identity(own["image"])].result()
        except ModelingError as error:
            threads.shutdown(cancel_futures=True)
            assert example
            raise ModelingError(f"{origin}, {example.place}: {str(error).removesuffix('.')}.") from error
    return placed
