"""The index keys of GLM-5.3: one for each group of tokens, pooled from theirs."""

from torch import Tensor


def pool_index_keys(
    members: Tensor, member_slots: Tensor, bias: Tensor, keys: Tensor, slots: Tensor, positions: Tensor
) -> None:
    """For each token that ends a group, store sum(softmax(gate + bias) * key), with a softmax for each channel.

    members: [slots, key | gate], of the group's tokens; bias: [ratio, size]; keys: [groups, size]. A token lies at
    `member_slots` in the first, and its group at `slots // ratio` in the last.
    """
    ratio = len(bias)
    ends = positions % ratio == ratio - 1
    key, gate = members.unflatten(0, (-1, ratio))[member_slots[ends].long() // ratio].float().chunk(2, -1)
    keys[slots[ends].long() // ratio] = ((gate + bias).softmax(1) * key).sum(1).to(keys.dtype)
