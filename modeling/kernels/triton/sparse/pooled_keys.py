"""The index keys of GLM-5.3 in Triton. See `reference.pooled_keys`."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pdl, pdl_wait, pow2


@triton.jit
def _pool_index_keys(
    members, member_slots, bias, keys, slots, positions,
    RATIO: tl.constexpr, SIZE: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, member, channel = tl.program_id(0), tl.arange(0, BLOCK_R)[:, None], tl.arange(0, BLOCK)
    pdl_wait(PDL)
    if tl.load(positions + token) % RATIO != RATIO - 1:
        return
    in_bounds = (member < RATIO) & (channel < SIZE)
    rows = members + (tl.load(member_slots + token).to(tl.int64) // RATIO * RATIO + member) * (2 * SIZE) + channel
    logits = tl.load(rows + SIZE, in_bounds, 0.0).to(tl.float32)
    logits += tl.load(bias + member * SIZE + channel, in_bounds, 0.0).to(tl.float32)
    logits = tl.where(member < RATIO, logits, float("-inf"))
    weights = tl.exp(logits - tl.max(logits, 0)[None, :])
    key = tl.sum(weights * tl.load(rows, in_bounds, 0.0).to(tl.float32), 0) / tl.sum(weights, 0)
    tl.store(keys + tl.load(slots + token).to(tl.int64) // RATIO * SIZE + channel, key, channel < SIZE)


def pool_index_keys(
    members: Tensor, member_slots: Tensor, bias: Tensor, keys: Tensor, slots: Tensor, positions: Tensor
) -> None:
    ratio, size = bias.shape
    _pool_index_keys[(len(positions),)](
        members, member_slots, bias.contiguous(), keys, slots, positions, ratio, size, pow2(ratio), pow2(size),
        **pdl(keys.device),
    )  # fmt: skip
