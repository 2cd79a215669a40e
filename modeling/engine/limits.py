"""The limits of a step, a request and a result. What is past them is refused before any work."""

import math

from modeling.cache.layout import MAX_CROSS_IMAGES, Layout, format_bytes
from modeling.devices import Device
from modeling.engine.multimodal.prompt import PromptImages
from modeling.engine.request import Request
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.options.loading import CHUNK_TOKENS

NARROW_HIDDEN = 1024
"""A GPU computes CHUNK_TOKENS through so narrow a layer faster than the host launches its kernels."""


def chunk_tokens(asked: int | None, model: CausalLM, device: Device) -> int:
    """The most tokens in a step."""
    narrow = device.kernels == "triton" and (getattr(model.config, "hidden_size", None) or math.inf) <= NARROW_HIDDEN
    tokens = asked or CHUNK_TOKENS * (2 if narrow else 1)
    return min(tokens, device.step_tokens or tokens)


def check_fits(request: Request, layout: Layout) -> None:
    needed = request.prompt_length + max(request.max_new_tokens - 1, 0)
    if needed > layout.tokens:
        output = f" with max_new_tokens={request.max_new_tokens}" if request.max_new_tokens else ""
        raise ModelingError(
            f"A request of {request.prompt_length:,} tokens{output} "
            f"does not fit in the cache of {layout.tokens:,} tokens. "
            "Raise max_cache_tokens or memory_fraction, or ask for less."
        )
    if request.images:
        _check_images_fit(request.images, layout)


def _check_images_fit(images: PromptImages, layout: Layout) -> None:
    if len(images.salt) > MAX_CROSS_IMAGES:
        raise ModelingError(f"A request has {len(images.salt)} images, but the limit is {MAX_CROSS_IMAGES}.")
    if len(set(images.salt)) > layout.images:
        raise ModelingError(
            f"A request has {len(set(images.salt))} images, but the cache holds {layout.images}. Raise memory_fraction."
        )
    largest = max(image.tokens for image, _ in images.placed)
    room = layout.window_pages * layout.page_size - layout.window - 2 * layout.page_size
    if layout.bidirectional and 0 < layout.window_pages < layout.pages and largest > room:
        raise ModelingError(
            f"An image of {largest:,} tokens is computed in one step, but the sliding-window layers have room for "
            f"{room:,}. Raise max_cache_tokens or memory_fraction."
        )


def check_room(device: Device, size: int, what: str, advice: str) -> None:
    """For a result of `size` bytes. An accelerator refuses too much; the host may grant it and kill the process."""
    if device.type == "cpu" and size > (free := device.free_memory()):
        raise ModelingError(f"{what} take {format_bytes(size)}, but only {format_bytes(free)} is free. {advice}")
