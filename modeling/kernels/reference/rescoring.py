"""Exact logits for the likeliest tokens, where a coarse LM head has given estimates for all."""

import torch
import torch.nn.functional as F
from torch import Tensor

CANDIDATES = 128


def rescore(logits: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    """Recompute in place, by the LM head `weight`, the largest logit among the ids of each remainder by CANDIDATES."""
    by_remainder = F.pad(logits, (0, -logits.shape[1] % CANDIDATES), value=-torch.inf).unflatten(1, (-1, CANDIDATES))
    ids = by_remainder.argmax(1) * CANDIDATES + torch.arange(CANDIDATES, device=logits.device)
    exact = F.embedding(ids, weight).float() @ hidden.float()[:, :, None]
    return logits.scatter_(1, ids, exact[:, :, 0].to(logits.dtype))
