"""A KV pool from another package: each page holds its keys and values head by head, as some kernel libraries want."""

import torch

from modeling.attention import Spec, StatePart
from modeling.cache import Pool


class HeadMajor(Pool):
    """Pages of [heads, tokens, size]."""

    def unsupported(self, spec: Spec) -> list[str]:
        return [] if spec.as_dense() else [f"{spec.kind} layers have no keys and values by head"]

    def stored(self, spec: Spec) -> Spec:
        return spec.as_dense() or spec

    def allocate(
        self, part: StatePart, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        if part.name not in ("keys", "values"):  # A backend's own part.
            return super().allocate(part, shape, dtype, device)
        pages, tokens, heads, size = shape
        return super().allocate(part, (pages, heads, tokens, size), dtype, device).transpose(1, 2)
