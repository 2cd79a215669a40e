"""The attention of `mla`, with its loads and shared memory laid out by hand, for Hopper and DeepSeek's sizes.

Shared memory has room for the queries and two tiles of latents. With two, Triton starts a load only after the products
on the tile before it, so nothing overlaps. Gluon, Triton's explicit dialect, lets the load go first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma

from modeling.kernels.triton.attention.paged import FIELDS
from modeling.kernels.triton.gluon_names import async_load, barrier
from modeling.kernels.triton.launch import LOG2E, pdl_wait

SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
LOADED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
# Each of the two groups of four warps takes half of the keys for the scores, and half of the channels for the output.
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
OUTPUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))


@gluon.jit
def _fetch(tile, rows, valid):
    """Start to copy a row from each of the pointers `rows` into `tile`. Rows that are not `valid` become zeros."""
    channel = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LOADED))
    async_load(tile, rows[:, None] + channel[None, :], valid[:, None])


@gluon.jit
def _fetch_keys(latent, rotary_key, latents, page, key, key_end, STRIDES: gl.constexpr, PAGE: gl.constexpr):
    entries = latents + page.to(gl.int64) * STRIDES[0] + key % PAGE * STRIDES[1]
    _fetch(latent, entries, key < key_end)
    _fetch(rotary_key, entries + latent.shape[1], key < key_end)
    async_copy.commit_group()


@gluon.jit
def attend_pipelined(
    q, q_rope, latents, out, items, pages, positions, spans, partial_outputs, partial_lse,
    STRIDES: gl.constexpr, PAGE: gl.constexpr, HEADS: gl.constexpr, RANK: gl.constexpr, ROTARY: gl.constexpr,
    SCALE: gl.constexpr, PROGRAMS: gl.constexpr, ROWS: gl.constexpr, KEYS: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    item, first_row = items + gl.program_id(0) // PROGRAMS * FIELDS, gl.program_id(0) % PROGRAMS * ROWS
    first_token, count, first_position = gl.load(item), gl.load(item + 1), gl.load(item + 2)
    pages += gl.load(item + 3)
    key_start, key_end, split = gl.load(item + 4), gl.load(item + 5), gl.load(item + 6)
    if positions is not None:
        first_position = gl.load(positions + first_token)
        key_end = gl.where(gl.load(item + 7) == 1, first_position + count, key_end)
    key = key_start + gl.arange(0, KEYS, gl.SliceLayout(1, LOADED))
    page = gl.load(pages + key // PAGE, key < key_end, 0)
    pdl_wait(PDL)
    if count == 0:
        return

    dtype: gl.constexpr = q.dtype.element_ty
    query = gl.allocate_shared_memory(dtype, [ROWS, RANK], SHARED)
    rope_query = gl.allocate_shared_memory(dtype, [ROWS, ROTARY], SHARED)
    latent = gl.allocate_shared_memory(dtype, [2, KEYS, RANK], SHARED)
    rotary_key = gl.allocate_shared_memory(dtype, [2, KEYS, ROTARY], SHARED)
    staged_weights = gl.allocate_shared_memory(dtype, [ROWS, KEYS], SHARED)
    first_offs = first_token.to(gl.int64) * HEADS
    loaded_row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LOADED))
    _fetch(query, q + (first_offs + loaded_row) * RANK, loaded_row < count * HEADS)
    _fetch(rope_query, q_rope + (first_offs + loaded_row) * ROTARY, loaded_row < count * HEADS)
    _fetch_keys(latent.index(0), rotary_key.index(0), latents, page, key, key_end, STRIDES, PAGE)
    page = gl.load(pages + (key + KEYS) // PAGE, key + KEYS < key_end, 0)

    last_key = first_position + (first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))) // HEADS
    last_key = gl.minimum(last_key, key_end - 1)
    column = key_start + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    acc, exp_sum = gl.zeros([ROWS, RANK], gl.float32, OUTPUT), gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    running_max = gl.full([ROWS], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
    for step in range(gl.cdiv(key_end - key_start, KEYS)):
        now, key = step % 2, key + KEYS
        barrier()  # Every warp is done with the other tile.
        _fetch_keys(latent.index(1 - now), rotary_key.index(1 - now), latents, page, key, key_end, STRIDES, PAGE)
        page = gl.load(pages + (key + KEYS) // PAGE, key + KEYS < key_end, 0)
        async_copy.wait_group(1)
        fence_async_shared()
        barrier()

        scores = gl.zeros([ROWS, KEYS], gl.float32, SCORES)
        scores = warpgroup_mma(rope_query, rotary_key.index(now).permute((1, 0)), scores)
        scores = warpgroup_mma(query, latent.index(now).permute((1, 0)), scores)
        scores = gl.where((column + step * KEYS)[None, :] <= last_key[:, None], scores * (SCALE * LOG2E), float("-inf"))
        new_max = gl.maximum(running_max, gl.max(scores, 1))
        weights, rescale = gl.exp2(scores - new_max[:, None]), gl.exp2(running_max - new_max)
        running_max, exp_sum = new_max, exp_sum * rescale[:, None] + weights
        staged_weights.store(weights.to(dtype))
        acc *= gl.convert_layout(rescale, gl.SliceLayout(1, OUTPUT))[:, None]
        fence_async_shared()
        barrier()
        acc = warpgroup_mma(staged_weights, latent.index(now), acc)
    async_copy.wait_group(0)

    total = gl.convert_layout(gl.sum(exp_sum, 1), gl.SliceLayout(1, OUTPUT))
    acc *= gl.where(total == 0, 0.0, 1 / total)[:, None]
    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, OUTPUT))
    valid, channel = row < count * HEADS, gl.arange(0, RANK, gl.SliceLayout(0, OUTPUT))[None, :]
    if split >= 0:
        offs = (gl.load(spans + 2 * (first_token + row // HEADS), valid, 0) + split).to(gl.int64) * HEADS + row % HEADS
        gl.store(partial_outputs + offs[:, None] * RANK + channel, acc, valid[:, None])
        gl.store(partial_lse + offs, gl.convert_layout(running_max, gl.SliceLayout(1, OUTPUT)) + gl.log2(total), valid)
    else:
        gl.store(out + (first_offs + row)[:, None] * RANK + channel, acc.to(dtype), valid[:, None])
