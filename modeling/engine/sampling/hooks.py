"""What can stand between a request's logits and its token: a caller that chooses it, and a constraint's mask.

Both need the request's tokens on the host, so they run after the forward pass is queued and the last step is committed.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div, host_buffer, upload
from modeling.engine.request import Job, Request


def pause(requests: Mapping[int, Request], lengths: Array, logits: Tensor) -> None:
    """Pass `logits[idx]` to the job of `requests[idx]`, whose output has `lengths[idx]` tokens, and pause them."""
    by_job: dict[Job | None, list[int]] = {}
    for idx, request in requests.items():
        by_job.setdefault(request.job, []).append(idx)
        request.paused = True
    for job, chosen in by_job.items():
        assert job and job.on_logits
        rows = logits if len(chosen) == len(logits) else logits[upload(np.array(chosen), logits.device)]
        job.on_logits(rows, np.array([requests[idx].index for idx in chosen]), lengths[chosen])


def bitmasks(requests: Mapping[int, Request], outputs: Sequence[Array], drafts: Array, logits: Tensor) -> Tensor:
    """The tokens that each row of `logits` [R * k, vocabulary] may choose, on its device.

    `requests` are those of the R that have a constraint, by their place, and `outputs` are theirs in the same order.
    `drafts` [R, k - 1] is negative past a request's own.
    """
    width = drafts.shape[1] + 1
    buffer = host_buffer((len(logits), ceil_div(logits.shape[1], 32)), torch.int32, logits.device)
    masks, places = buffer.numpy(), list(requests)
    if len(places) < len(masks):
        unconstrained = np.ones(len(masks), bool)
        unconstrained[np.array(places) * width] = False
        masks[unconstrained] = -1
    for column in range(width):  # The next token, and the one after each draft that could be accepted.
        constraints: list[Any] = [requests[idx].constraint for idx in places]
        constraints[0].fill_masks(constraints, outputs, masks, [idx * width + column for idx in places])
        longer = {
            idx: np.append(output, draft)
            for idx, output in zip(places if column < width - 1 else (), outputs, strict=False)
            if _may_go_on(requests[idx], draft := drafts[idx, column], masks[idx * width + column])
        }
        if not longer:
            break
        places, outputs = list(longer), list(longer.values())
    return buffer.to(logits.device, non_blocking=True)


def _may_go_on(request: Request, token: int, mask: Array) -> bool:
    return token >= 0 and token not in request.eos and bool(int(mask[token // 32]) >> int(token) % 32 & 1)
