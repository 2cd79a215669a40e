"""Padded [batch, length] tensors, as transformers takes them, to and from our flat requests."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Self

import numpy as np
import torch

from modeling.arrays import Array
from modeling.errors import ModelingError
from modeling.runtime.prompts import Prompts

_NO_CACHE = (
    "past_key_values are not implemented, and not needed: pass the whole sequence each time, or call score(pairs). "
    "Tokens that were seen before come from the prefix cache."
)
_UNIMPLEMENTED = {
    "past_key_values": _NO_CACHE,
    "inputs_embeds": "inputs_embeds are not implemented. Pass input_ids.",
    "token_type_ids": "token_type_ids are not implemented. Call the tokenizer with return_token_type_ids=False.",
    "output_attentions": "output_attentions is not implemented: attention weights are never formed.",
}


class NoCache:
    """An output's `past_key_values`. Were it None, a loop that passes it back would silently lose its context."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else ModelingError(_NO_CACHE)

    def __getitem__(self, index: object) -> NoReturn:
        raise ModelingError(_NO_CACHE)


def refuse_unimplemented(options: Mapping[str, Any]) -> dict[str, Any]:
    """The other options."""
    for name, reason in _UNIMPLEMENTED.items():
        if options.get(name) is not None and options[name] is not False:
            raise ModelingError(reason)
    return {name: value for name, value in options.items() if name not in _UNIMPLEMENTED}


class Padded(NamedTuple):
    ids: torch.Tensor
    mask: Array
    rows: list[Array]
    """The tokens of each row that the mask keeps. Positions count these alone, wherever the padding is."""
    adapters: list[int]
    vocabulary: int

    def repeated(self, copies: int) -> Self:
        return self._replace(
            ids=self.ids.repeat_interleave(copies, 0),
            mask=self.mask.repeat(copies, 0),
            rows=[row for row in self.rows for _ in range(copies)],
            adapters=[adapter for adapter in self.adapters for _ in range(copies)],
        )


def integer_matrix(name: str, value: Any, shape: torch.Size | None = None) -> torch.Tensor:
    if not isinstance(value, torch.Tensor) or value.dim() != 2 or value.is_floating_point() or not value.numel():
        found = (
            f"{value.dtype} of shape {list(value.shape)}"
            if isinstance(value, torch.Tensor)
            else f"a {type(value).__name__}"
        )
        raise ModelingError(f"{name} must be a non-empty integer tensor of shape [batch, length], not {found}.")
    if shape is not None and value.shape != shape:
        raise ModelingError(f"{name} has shape {list(value.shape)}, but input_ids has {list(shape)}.")
    return value


def unpad(prompts: Sequence[Prompts], ids: torch.Tensor, attention_mask: Any) -> Padded:
    if len(sizes := sorted({own.vocabulary for own in prompts})) > 1:
        raise ModelingError(f"Adapters with vocabularies of {sizes} cannot share one tensor. Call score or complete.")
    mask = np.ones(ids.shape, bool)
    if attention_mask is not None:
        if isinstance(attention_mask, torch.Tensor) and not ((attention_mask == 0) | (attention_mask == 1)).all():
            raise ModelingError("attention_mask may hold only 0 and 1.")
        kept = attention_mask != 0 if isinstance(attention_mask, torch.Tensor) else attention_mask
        mask = integer_matrix("attention_mask", kept, ids.shape).cpu().numpy()
    rows = [
        own.fitting(own.ids(row[kept], f"row {index} of input_ids"), f"row {index} of input_ids")
        for index, (own, row, kept) in enumerate(zip(prompts, ids.cpu().numpy(), mask, strict=True))
    ]
    return Padded(ids, mask, rows, [own.adapter for own in prompts], sizes[0])
