"""The LoRA factors of one weight."""

from typing import Any, NamedTuple

import torch
from torch import Tensor


class Factors(NamedTuple):
    """The weight becomes W + scale * up @ down, as [out, in], and under DoRA each row then gets its `magnitude`.

    For all the experts of a layer at once, the three have a first axis of experts.
    """

    target: Any
    """The weight's `Target` in the language model, or None in a vision tower."""
    down: Tensor
    up: Tensor
    scale: float
    magnitude: Tensor | None
    bias: Tensor | None
    """scale * bias is added to the output."""

    def to(self, device: torch.device) -> "Factors":
        fields: list[Any] = [field.to(device) if torch.is_tensor(field) else field for field in self]
        return Factors(*fields)

    def merged(self, weight: Tensor) -> tuple[Tensor, Tensor | None]:
        """In float32: the adapted [out, in] weight, and what DoRA has multiplied each row by."""
        add_product = torch.addmm if weight.dim() == 2 else torch.baddbmm
        merged = add_product(weight.float(), self.up.float(), self.down.float(), alpha=self.scale)
        if self.magnitude is None:
            return merged, None
        lengths, shard = merged.norm(dim=1), self.target and self.target.shard
        if shard and shard.axis == 1:
            lengths = shard.ranks.all_reduce(lengths.square()).sqrt()
        dora_scale = self.magnitude.float() / lengths.clamp(min=1e-30)
        return merged.mul_(dora_scale[:, None]), dora_scale
