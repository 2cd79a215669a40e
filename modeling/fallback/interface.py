"""Redirects the attention calls of transformers' model code to a handler, through its attention interface."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

RUN, PROBE, WITH_MASKS = "modeling", "modeling_probe", "modeling_with_masks"
"""The names that are registered in transformers' attention interface.

Under RUN, transformers builds no masks. Under PROBE it gives their rules, and under WITH_MASKS eager attention's.
"""


@dataclass(frozen=True, eq=False)
class MaskRule:
    """Stands in for a mask while probing: `allows(batch, head, query, key)`, and its window or chunk size."""

    allows: Callable[..., Tensor]
    size: int | None

    def __getitem__(self, index: Any) -> "MaskRule":
        """Gemma 4 slices its masks to the tokens whose logits are asked for, and we ask for all."""
        if not all(axis in (slice(None), slice(0, None)) for axis in (index if type(index) is tuple else [index])):
            raise TypeError(f"A part of a {type(self).__name__} is no rule.")
        return self


class Call(NamedTuple):
    """One attention call of the model code. q, k and v are [tokens, heads, size], and already rotated."""

    module: nn.Module
    q: Tensor
    k: Tensor
    v: Tensor
    mask: Any
    keywords: dict[str, Any]


Handler: TypeAlias = Callable[[Call], Tensor]
"""Returns [tokens, heads, value size]."""

_handler: ContextVar[Handler] = ContextVar("attention")


@contextmanager
def attending(handler: Handler) -> Iterator[None]:
    token = _handler.set(handler)
    try:
        yield
    finally:
        _handler.reset(token)


def select(model: nn.Module, name: str) -> None:
    for module in model.modules():
        if hasattr(config := getattr(module, "config", None), "_attn_implementation"):
            config._attn_implementation = name  # type: ignore[union-attr]


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **keywords: Any
) -> tuple[Tensor, None]:
    (q,), (k,), (v,) = (x.transpose(1, 2).contiguous() for x in (query, key, value))
    return _handler.get()(Call(module, q, k, v, attention_mask, keywords))[None], None


def _mask_rule(mask_function: Callable[..., Tensor], local_size: int | None = None, **_: Any) -> MaskRule:
    return MaskRule(mask_function, local_size)


for _name in (RUN, PROBE, WITH_MASKS):
    AttentionInterface.register(_name, _attend)
AttentionMaskInterface.register(PROBE, _mask_rule)
AttentionMaskInterface.register(WITH_MASKS, eager_mask)
