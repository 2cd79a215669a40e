"""Rows of a table that lies in host memory."""

from torch import Tensor


def gather_rows(table: Tensor, ids: Tensor, like: Tensor) -> Tensor:
    """`table[ids]`, on the device and in the dtype of `like`. An id outside the table gives zeros."""
    ids = ids.to(table.device)
    outside = (ids < 0) | (ids >= len(table))
    return table[ids.masked_fill(outside, 0)].to(like.dtype).masked_fill_(outside[..., None], 0).to(like.device)
