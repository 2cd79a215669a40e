"""Prepares the blocks of a KV cache for a kernel that reads them whole, as FlexAttention does."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pdl, pdl_wait, pow2


@triton.jit
def _open_blocks(
    values, key_positions, positions, slots,
    STRIDES: tl.constexpr, PAGE: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_D: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    position, first_slot = tl.load(positions + tl.program_id(0)), tl.load(slots + tl.program_id(0))
    pdl_wait(PDL, SHORT_KERNEL=True)
    if position % BLOCK == 0:
        offset, channel = tl.arange(0, BLOCK), tl.arange(0, BLOCK_D)[None, :]
        slot = first_slot.to(tl.int64) + offset
        tl.store(key_positions + slot, position + offset)
        rows = (values + slot // PAGE * STRIDES[0] + slot % PAGE * STRIDES[1])[:, None]
        for head in range(HEADS):
            tl.store(rows + head * STRIDES[2] + channel, 0.0, channel < DIM)


def open_blocks(values: Tensor, key_positions: Tensor, positions: Tensor, slots: Tensor, block: int) -> None:
    """For each of the step's tokens that starts a block: note the block's positions, and zero its values.

    A masked key has the weight 0, which would not cancel a NaN that is left in the pool.
    """
    _, page, heads, dim = values.shape
    _open_blocks[(len(slots),)](
        values, key_positions, positions, slots, values.stride()[:3], page, heads, dim, block, pow2(dim),
        **pdl(values.device),
    )  # fmt: skip
