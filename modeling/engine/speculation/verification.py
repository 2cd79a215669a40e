"""The outcome of a verification on the device, so that the next step can be queued before the host has read it."""

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array
from modeling.engine.sampling.sampler import SamplingInputs
from modeling.speculation import MAX_DRAFTS

NO_ROW = -1
"""Indexes an entry of `LastVerification.drafts_accepted` that is always 0."""


class LastVerification:
    """The tokens and the number of accepted drafts of each row's last verification.

    A step that follows one in flight is planned as if no draft had been accepted, with pages for the case that all
    were. On the device its positions then move on by `drafts_accepted`.
    """

    def __init__(self, rows: int, device: torch.device) -> None:
        self.tokens = torch.zeros(rows, MAX_DRAFTS + 1, dtype=torch.int32, device=device)
        self.drafts_accepted = torch.zeros(rows + 1, dtype=torch.int32, device=device)

    def record(self, rows: Tensor, tokens: Tensor, accepted: Tensor) -> None:
        self.tokens[:, : tokens.shape[1]].index_copy_(0, rows, tokens)
        self.drafts_accepted.index_copy_(0, rows, accepted - 1)

    def skip_accepted(self, sampling: SamplingInputs[Tensor], follows: Tensor, width: int) -> SamplingInputs[Tensor]:
        """Of each request's `width + MAX_DRAFTS` positions, the `width` that follow its accepted drafts."""
        rows = sampling.rows
        indices = torch.arange(len(rows) * (width + MAX_DRAFTS), device=rows.device).view(len(rows), -1)[:, :width]
        indices = (indices + self.drafts_accepted[follows, None]).flatten()
        return sampling.map(lambda values: values[indices])


def followed_rows(rows: Array, follows: bool) -> Array:
    """The index into `drafts_accepted` for requests on `rows`, of which 0 is padding."""
    return np.where((rows > 0) & follows, rows, NO_ROW)
