"""Cuts a ragged batch into padded groups of requests, for the layers that carry a state from token to token."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, running_total, upload
from modeling.attention import Backend, ForwardBatch, Plan, rebound


class Group(NamedTuple):
    """N requests of like length, padded to L tokens by repeating their last."""

    linear_state_indices: Tensor
    """[N]: their rows."""
    has_initial_state: Tensor
    """[N, 1, 1]: false for a request that starts here, whose row may hold anything."""
    tokens: Tensor
    """[N, L]: indices into the step's tokens."""
    real: Tensor
    """[N, L, 1]: false for padding."""
    kept: Tensor
    """[N, conv_kernel - 1, 1]: the places, among the old history and the new tokens, of the next history."""
    unpadded: Tensor
    """The flat places in [N, L] that are not padding."""

    def after_history(self, history: Tensor, new: Tensor) -> Tensor:
        """[N, conv_kernel - 1 + L, C] in float32: the history, then the tokens of `new`. It advances `history`."""
        rows = self.linear_state_indices
        seen = torch.cat([history[rows].where(self.has_initial_state, 0), new[self.tokens]], 1)
        history[rows] = seen.take_along_dim(self.kept, 1)
        return seen.float()

    def memory(self, part: Tensor) -> Tensor:
        return part[self.linear_state_indices].where(self.has_initial_state[..., None], 0)

    def scatter(self, outputs: Tensor, out: Tensor) -> None:
        """Write `outputs` [N, L, ...] to their tokens in `out`."""
        out[self.tokens.flatten()[self.unpadded]] = outputs.flatten(0, 1)[self.unpadded].to(out.dtype)


class GroupsPlan(Plan):
    groups: list[Group] = rebound()


class InGroups(Backend):
    """The base for specs that have a `conv_kernel`."""

    def unsupported(self, spec: Any, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []

    def plan(self, spec: Any, batch: ForwardBatch, into: GroupsPlan | None = None) -> GroupsPlan:
        q_lens, starts = batch.q_lens_host, running_total(batch.q_lens_host)

        def group(requests: Array) -> Group:
            lengths = q_lens[requests, None]
            place = np.arange(lengths.max())
            fields = (
                (batch.kv_lens_host > q_lens)[requests, None, None],
                starts[requests, None] + np.minimum(place, lengths - 1),
                (place < lengths)[..., None],
                (lengths + np.arange(spec.conv_kernel - 1))[..., None],
                np.flatnonzero(place < lengths),
            )
            rows = batch.rows[upload(requests, batch.device)].long()
            return Group(rows, *(upload(field, batch.device) for field in fields))

        sizes = np.ceil(2 * np.log2(q_lens))
        groups = [group(np.flatnonzero(sizes == size)) for size in np.unique(sizes)]
        return GroupsPlan(groups=groups).place(batch.device, into)
