"""The queries and averaged keys of Qwen Sparse Attention's indexer, in one kernel. See `reference.index_keys`."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.index_keys import IndexCache, IndexInputs, IndexPositions
from modeling.kernels.reference.norm_rope import RopeParams
from modeling.kernels.triton.launch import pdl, pdl_wait, pow2, row_major


@triton.jit
def _normed_and_rotated(
    x, gain, partner, angle, is_rotated, SIZE: tl.constexpr, EPS: tl.constexpr, MSCALE: tl.constexpr
):
    """x is [rows, channels]. The first channel of a RoPE pair has the negative `angle`."""
    x *= tl.rsqrt(tl.sum(x * x, 1) / SIZE + EPS)[:, None] * gain
    other = tl.gather(x, tl.broadcast_to(partner, x.shape), 1)
    return tl.where(is_rotated, (x * tl.cos(angle) + other * tl.sin(angle)) * MSCALE, x)


@triton.jit(do_not_specialize=["axis_stride"])
def _store_index_keys(
    q, k, q_weight, k_weight, out, token_keys, keys, group_positions, positions, slots, rope_positions, axes,
    frequencies, q_stride, k_stride, axis_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, RATIO: tl.constexpr, EPS: tl.constexpr, NORM_WEIGHT_OFFSET: tl.constexpr,
    PAIRS: tl.constexpr, MSCALE: tl.constexpr, ADJACENT: tl.constexpr, ROPE_OFFSET: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """Two programs a token: one for its queries, and one for its key."""
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    in_bounds, within = channel < SIZE, channel - ROPE_OFFSET
    is_rotated = (within >= 0) & (within < 2 * PAIRS)
    pair, is_second = within // 2 if ADJACENT else within % PAIRS, within % 2 == 1 if ADJACENT else within >= PAIRS
    sign = tl.where(is_second, 1, -1)
    partner = tl.where(is_rotated, channel - sign * (1 if ADJACENT else PAIRS), channel)
    frequency = tl.load(frequencies + pair, is_rotated, 0.0) * sign
    axis = channel * 0 if axes is None else tl.load(axes + pair, is_rotated, 0).to(tl.int32)
    member, slot = tl.load(positions + token) % RATIO, tl.load(slots + token).to(tl.int64)
    weight = q_weight if tl.program_id(1) == 0 else k_weight
    gain = tl.load(weight + channel, in_bounds, 0.0).to(tl.float32) + NORM_WEIGHT_OFFSET
    pdl_wait(PDL, SHORT_KERNEL=True)

    if tl.program_id(1) == 0:
        head = tl.arange(0, BLOCK_H)[:, None]
        offs, is_query = head * SIZE + channel, (head < HEADS) & in_bounds
        queries = tl.load(q + token * q_stride + offs, is_query, 0.0).to(tl.float32)
        angle = tl.load(rope_positions + axis * axis_stride + token).to(tl.float32) * frequency
        queries = _normed_and_rotated(queries, gain, partner, angle, is_rotated, SIZE, EPS, MSCALE)
        tl.store(out + token * (HEADS * SIZE) + offs, queries, is_query)
        return
    tl.store(token_keys + slot * SIZE + channel, tl.load(k + token * k_stride + channel, in_bounds), in_bounds)
    group_positions += slot // RATIO * 3
    if member == 0:
        each = tl.arange(0, 4)
        tl.store(group_positions + each, tl.load(rope_positions + each * axis_stride + token, each < 3), each < 3)
    if member == RATIO - 1:  # Other programs are storing this step's members, so those are read from the inputs.
        age = tl.arange(0, BLOCK_R)[:, None]
        is_new = (age < RATIO) & (tl.load(slots + token - age, age <= token, -RATIO) == slot - age)
        new = tl.load(k + (token - age) * k_stride + channel, is_new & in_bounds, 0.0).to(tl.float32)
        old = tl.load(token_keys + (slot - age) * SIZE + channel, ~is_new & (age < RATIO) & in_bounds, 0.0)
        mean = tl.sum(new + old.to(tl.float32), 0)[None, :] / RATIO
        opened = tl.sum(is_new.to(tl.int32)) == RATIO
        first = tl.load(rope_positions + axis * axis_stride + token - (RATIO - 1), opened & in_bounds, 0)
        first += tl.load(group_positions + axis, ~opened & in_bounds, 0)
        key = _normed_and_rotated(mean, gain, partner, first.to(tl.float32) * frequency, is_rotated, SIZE, EPS, MSCALE)
        tl.store(keys + slot // RATIO * SIZE + channel, key, in_bounds)


def store_index_keys(
    inputs: IndexInputs, cache: IndexCache, at: IndexPositions, rope: RopeParams, ratio: int
) -> Tensor:
    q, k, q_norm = row_major(inputs.q), row_major(inputs.k), inputs.q_norm
    (tokens, heads, size), out = q.shape, q.new_empty(q.shape)
    rope_positions = at.positions.expand(3, -1) if at.rope_positions is None else at.rope_positions
    _store_index_keys[tokens, 2](
        q, k, q_norm.weight, inputs.k_norm.weight, out, *cache, at.positions, at.slots, rope_positions, at.axes,
        rope.frequencies, q.stride(0), k.stride(0), rope_positions.stride(0), heads, size, ratio, q_norm.eps,
        q_norm.offset, len(rope.frequencies), *rope[1:], pow2(heads), pow2(ratio), pow2(size), **pdl(q.device),
    )  # fmt: skip
    return out
