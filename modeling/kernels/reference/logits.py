"""What sampling and scoring need from rows of logits."""

import torch
from torch import Tensor


def summarise(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's first largest index (int32) and log-sum-exp (float32). The index is -1 where that is not finite."""
    total = logits.float().logsumexp(-1)
    return torch.where(total.isfinite(), logits.argmax(-1), -1).int(), total
