"""Rows of a table that lies in host memory."""

import torch
from torch import Tensor


def gather_rows(table: Tensor, ids: Tensor, device: torch.device) -> Tensor:
    """`table[ids]`, on `device`. An id outside the table gives zeros."""
    ids = ids.to(table.device)
    outside = (ids < 0) | (ids >= len(table))
    return table[ids.masked_fill(outside, 0)].masked_fill_(outside[..., None], 0).to(device)
