"""The limits of a step, a request and a result. What is past them is refused before any work."""

import math

from modeling.cache.layout import Layout, format_bytes
from modeling.devices import Device
from modeling.engine.request import Request
from modeling.errors import ModelingError
from modeling.loading.plan import LoadPlan
from modeling.options.loading import CHUNK_TOKENS

NARROW_HIDDEN = 1024
"""Up to this hidden size, a GPU computes CHUNK_TOKENS faster than the host launches the kernels."""
_ALWAYS_FREE = 1 << 20
"""Asking the system takes longer than all else in a small call."""


def chunk_tokens(plan: LoadPlan) -> int:
    """The most tokens in a step."""
    device, hidden = plan.device, getattr(plan.model.config, "hidden_size", None) or math.inf
    narrow = device.kernels == "triton" and hidden <= NARROW_HIDDEN
    tokens = plan.options.chunk_tokens or CHUNK_TOKENS * (2 if narrow else 1)
    return min(tokens, device.step_tokens or tokens)


def check_fits(request: Request, layout: Layout) -> None:
    may_exceed = request.prompt_length + request.max_new_tokens > layout.tokens
    if may_exceed and (needed := layout.most_held(request.span)) > layout.tokens:
        output = f" with max_new_tokens={request.max_new_tokens}" if request.max_new_tokens else ""
        advice = f"lower the budget or chunk_tokens: it holds up to {needed:,}" if layout.eviction else "ask for less"
        raise ModelingError(
            f"A request of {request.prompt_length:,} tokens{output} "
            f"does not fit in the cache of {layout.tokens:,} tokens. "
            f"Raise max_cache_tokens or memory_fraction, or {advice}."
        )
    if request.images:
        request.images.check_fits(layout)


def check_free_memory(device: Device, size: int, what: str, advice: str) -> None:
    """Refuse a result of `size` bytes that the host would grant and then kill the process for."""
    if device.type == "cpu" and size > _ALWAYS_FREE and size > (free := device.free_memory()):
        raise ModelingError(f"{what} take {format_bytes(size)}, but only {format_bytes(free)} is free. {advice}")
