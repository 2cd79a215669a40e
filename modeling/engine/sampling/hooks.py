"""What a request can put between its logits and the sampler: a logits processor, and a constraint's mask.

Both need the request's tokens on the host, so they run after the forward pass is queued and the last step is committed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div, upload
from modeling.engine.request import Request


def apply_hooks(
    requests: Sequence[Request | None],
    tokens: Sequence[Array],
    drafts: Sequence[Array],
    logits: Tensor,
    apply_bitmask: Callable[[Tensor, Tensor], Tensor],
) -> tuple[Tensor, Array]:
    """The scores for `logits` [requests * k, vocabulary], and which requests sample from them.

    The others have finished meanwhile (None), or are paused by their logits processor.
    """
    scores, sampled = logits, np.array([request is not None for request in requests])
    for idx, request in enumerate(requests):
        if request and request.logits_processor:
            scores = logits.to(torch.float32, copy=True) if scores is logits else scores
            row = scores[idx].clone()
            processed = request.logits_processor(tokens[idx], row)
            request.paused_logits, sampled[idx] = row if processed is None else None, processed is not None
            if processed is not None:
                scores[idx] = processed
    constrained = {idx: request for idx, request in enumerate(requests) if request and request.constraint}
    if not constrained:
        return scores, sampled
    width = len(logits) // len(requests)
    masks = np.full((len(logits), ceil_div(logits.shape[1], 32)), -1, np.int32)
    outputs = {idx: tokens[idx][request.prompt_length :] for idx, request in constrained.items()}
    for column in range(width):  # The next token, and the one after each draft that could be accepted.
        indices = list(outputs)
        batch: list[Any] = [constrained[idx].constraint for idx in indices]
        batch[0].fill_masks(batch, list(outputs.values()), masks, [idx * width + column for idx in indices])
        outputs = {
            idx: np.append(outputs[idx], drafts[idx][column])
            for idx in indices
            if column < len(drafts[idx])
            and sampled[idx]
            and _may_go_on(constrained[idx], int(drafts[idx][column]), masks[idx * width + column])
        }
        if not outputs:
            break
    return apply_bitmask(scores, upload(masks, logits.device)), sampled


def _may_go_on(request: Request, token: int, mask: Array) -> bool:
    return token not in request.eos and bool(int(mask[token // 32]) >> token % 32 & 1)
