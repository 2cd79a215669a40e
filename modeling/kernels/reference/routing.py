"""The MoE router: the top-k experts of each token, and their weights."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation, normalise

SCORES: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": lambda logits: logits.softmax(-1),
    "sigmoid": torch.sigmoid,
    "sqrt_softplus": lambda logits: F.softplus(logits).sqrt(),
}


class Routing(NamedTuple):
    """A token goes to the `top_k` experts with the best `scoring_func`, and those scores weight them.

    With `groups`, it chooses only within the `top_groups` runs of experts whose best `top_k_per_group` have the largest
    sum. With `norm_order`, the weights are divided by their p-norm of that order. Then they are multiplied by `scale`.
    """

    top_k: int
    scoring_func: str = "softmax"
    norm_order: float | None = None
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    top_k_per_group: int = 1


class Routes(NamedTuple):
    """[tokens, top_k] each: integer expert ids, and float32 weights."""

    ids: Tensor
    weights: Tensor


def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    correction_bias: Tensor | None = None,
    ids: Tensor | None = None,
    norm: Normalisation | None = None,
) -> tuple[Tensor, Routes]:
    """norm(x), which the experts need too, and its routes.

    `correction_bias` [experts] is added to the scores for the choice, but not for the weights. `ids` replace the
    choice. The logits are float32: rounded ones would tie, and a tie sends a token to another expert.
    """
    x = x if norm is None else normalise(x, norm)
    scores = SCORES[routing.scoring_func](F.linear(x.float(), weight.float(), None if bias is None else bias.float()))
    if ids is None:
        choice = scores if correction_bias is None else scores + correction_bias
        if routing.top_groups < routing.groups:
            grouped = choice.unflatten(-1, (routing.groups, -1))
            group_scores = grouped.topk(routing.top_k_per_group).values.sum(-1)
            dropped = group_scores.topk(routing.groups - routing.top_groups, largest=False).indices
            choice = grouped.scatter(1, dropped[..., None].expand(-1, -1, grouped.shape[-1]), -torch.inf).flatten(1)
        ids = choice.topk(routing.top_k).indices
    weights = scores.gather(1, ids.long())
    if routing.norm_order is not None:
        weights = weights / (torch.linalg.vector_norm(weights, routing.norm_order, -1, keepdim=True) + 1e-20)
    return x, Routes(ids, weights * routing.scale)
