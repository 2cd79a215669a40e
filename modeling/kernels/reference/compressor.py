"""DeepSeek-V4's KV compressor: softmax pooling of tokens into entries, which can stop and resume at any token."""

import torch
from torch import Tensor

ITEM_FIELDS = ("request", "token", "count", "position", "entry", "resumes", "closes", "unused")
"""The int32 columns of a work list. An item adds `count` tokens, the first at `position`, to one entry of a request.

It `has_initial_state` if earlier steps added to that entry, and `closes` it if no later step will.
"""


def softmax_pool(
    values: Tensor, gates: Tensor, bias: Tensor, unfinished: Tensor, rows: Tensor, items: Tensor, longest: int
) -> Tensor:
    """Each item's entry so far: [items, size] in float32. No request adds more than `longest` tokens.

    values, gates: [tokens, span * size]; bias: [ratio, span * size]. Until it closes, entry e of a request is kept in
    `unfinished[row, e % span]` as an online softmax: the largest logit, the sum of weights, and the weighted sum.
    """
    ratio = len(bias)
    _, span, _, size = unfinished.shape
    request, token, count, position, entry, has_initial_state, closes, _ = items.long().unbind(1)
    row = rows[request]
    offset = torch.arange(min(longest, span * ratio), device=items.device)
    not_padding, offset = offset < count[:, None], torch.minimum(offset, count[:, None] - 1)
    token, position = token[:, None] + offset, position[:, None] + offset
    channel_set = position // ratio - entry[:, None] + span - 1

    empty = unfinished.new_zeros(3, size)
    empty[0] = -torch.inf
    running_max, exp_sum, total = (
        unfinished[row, entry % span].where(has_initial_state[:, None, None] != 0, empty).unbind(1)
    )
    logits = gates.unflatten(1, (span, size))[token, channel_set].float()
    logits = logits + bias.view(ratio, span, size)[position % ratio, channel_set]
    new_max = torch.maximum(running_max, logits.amax(1))
    weights, rescale = (logits - new_max[:, None]).exp() * not_padding[..., None], (running_max - new_max).exp()
    exp_sum = exp_sum * rescale + weights.sum(1)
    total = total * rescale + (weights * values.unflatten(1, (span, size))[token, channel_set]).sum(1)

    kept = closes == 0
    unfinished[row[kept], entry[kept] % span] = torch.stack([new_max, exp_sum, total], 1)[kept]
    return total / exp_sum
