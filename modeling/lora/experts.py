"""LoRA on routed experts. As in peft, it is added to a layer's weights for the length of that layer's pass."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.func import functional_call

from modeling.kernels.reference.narrow import NarrowWeight
from modeling.kernels.reference.packed import plain
from modeling.kernels.reference.routing import Routes
from modeling.lora.factors import Factors


class ExpertFactors(NamedTuple):
    """The update of a stacked weight is up @ down: [experts, out, rank] and [experts, rank, in], with the scale."""

    down: Tensor
    up: Tensor


def stack_factors(weight: Tensor, group: Sequence[Factors]) -> ExpertFactors:
    """One update from the factors of all experts, or of single experts' projections. Gate and up share no rank."""
    (count, outputs, inputs), indices = weight.shape, []
    used = np.zeros(count, np.int64)
    for factors in group:
        start = int(used[experts := factors.target.where[:1]].max())
        used[experts] = end = start + factors.down.shape[-2]
        indices.append(slice(start, end))
    down, up = weight.new_zeros(count, int(used.max()), inputs), weight.new_zeros(count, outputs, int(used.max()))
    for factors, ranks in zip(group, indices, strict=True):
        down[factors.target.where[:1]][..., ranks, :] = factors.down
        up[factors.target.where][..., ranks] = factors.up.float() * factors.scale
    return ExpertFactors(down, up)


def _of_experts(stacked: Tensor, ids: Tensor) -> Tensor:
    if isinstance(stacked, NarrowWeight):
        return stacked.stored.index_select(0, ids).float()
    return plain(stacked).index_select(0, ids)


class AdaptedExperts(nn.Module):
    """Calls `base` with updated weights. A step of few tokens updates only the experts that they are routed to."""

    def __init__(self, base: nn.Module, changes: Mapping[str, ExpertFactors], invariant: bool) -> None:
        super().__init__()
        self.base, self._changes, self._invariant = base, changes, invariant

    def __getattr__(self, name: str) -> Any:
        base = super().__getattr__("base")
        return base if name == "base" else getattr(base, name)

    def forward(self, x: Tensor, routes: Routes, residual: Tensor | None = None) -> Tensor:
        weights: dict[str, Tensor] = dict(self.base.named_parameters())
        changes, ids = self._changes, routes.ids.flatten()
        if len(ids) < self.count and not (self._invariant or self.has_scales_by_expert):
            weights = {name: _of_experts(stacked, ids) for name, stacked in weights.items()}
            changes = {
                name: ExpertFactors(*(f.index_select(0, ids) for f in factors)) for name, factors in changes.items()
            }
            routes = routes._replace(ids=torch.arange(len(ids), dtype=ids.dtype, device=ids.device).view_as(routes.ids))
        # Not baddbmm: a cuBLAS kernel may let the next one start early, and ours fetch weights before they wait.
        weights |= {name: torch.bmm(up, down).add_(plain(weights[name])) for name, (down, up) in changes.items()}
        return functional_call(self.base, weights, (x, routes, residual))
