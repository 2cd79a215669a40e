"""The attention of `mla`, with its loads and shared memory laid out by hand, for Hopper and DeepSeek's sizes.

Shared memory has room for the queries and two tiles of latents. With two, Triton starts a load only after the products
on the tile before it, so nothing overlaps. Gluon, Triton's explicit dialect, lets the load go first.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, warpgroup_mma

from modeling.kernels.triton.attention.paged import FIELDS
from modeling.kernels.triton.gluon_names import async_load, barrier
from modeling.kernels.triton.launch import LOG2E, await_inputs

SHARED = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
LOADED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0]))
# Each of the two groups of four warps takes half of the keys for the scores, and half of the channels for the output.
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 32, 16]))
OUTPUT = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 2], [16, 256, 16]))


@gluon.jit
def _fetch(tile, rows, live):
    """Start to copy a row from each of the pointers `rows` into `tile`. Rows that are not `live` become zeros."""
    channel = gl.arange(0, tile.shape[1], gl.SliceLayout(0, LOADED))
    async_load(tile, rows[:, None] + channel[None, :], live[:, None])


@gluon.jit
def _fetch_keys(latent, rotary_key, latents, page, key, key_end, STRIDES: gl.constexpr, PAGE: gl.constexpr):
    entries = latents + page.to(gl.int64) * STRIDES[0] + key % PAGE * STRIDES[1]
    _fetch(latent, entries, key < key_end)
    _fetch(rotary_key, entries + latent.shape[1], key < key_end)
    async_copy.commit_group()


@gluon.jit
def attend_pipelined(
    q, q_rope, latents, out, items, pages, spans, partial_outputs, partial_lse,
    STRIDES: gl.constexpr, PAGE: gl.constexpr, HEADS: gl.constexpr, RANK: gl.constexpr, ROTARY: gl.constexpr,
    SCALE: gl.constexpr, PROGRAMS: gl.constexpr, ROWS: gl.constexpr, KEYS: gl.constexpr, PDL: gl.constexpr,
):  # fmt: skip
    item, first_row = items + gl.program_id(0) // PROGRAMS * FIELDS, gl.program_id(0) % PROGRAMS * ROWS
    first_token, count, first_position = gl.load(item), gl.load(item + 1), gl.load(item + 2)
    pages += gl.load(item + 3)
    key_start, key_end, split = gl.load(item + 4), gl.load(item + 5), gl.load(item + 6)
    key = key_start + gl.arange(0, KEYS, gl.SliceLayout(1, LOADED))
    page = gl.load(pages + key // PAGE, key < key_end, 0)
    await_inputs(PDL)
    if count == 0:
        return

    dtype: gl.constexpr = q.dtype.element_ty
    query = gl.allocate_shared_memory(dtype, [ROWS, RANK], SHARED)
    rope_query = gl.allocate_shared_memory(dtype, [ROWS, ROTARY], SHARED)
    latent = gl.allocate_shared_memory(dtype, [2, KEYS, RANK], SHARED)
    rotary_key = gl.allocate_shared_memory(dtype, [2, KEYS, ROTARY], SHARED)
    staged_weights = gl.allocate_shared_memory(dtype, [ROWS, KEYS], SHARED)
    first_place = first_token.to(gl.int64) * HEADS
    loaded_row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, LOADED))
    _fetch(query, q + (first_place + loaded_row) * RANK, loaded_row < count * HEADS)
    _fetch(rope_query, q_rope + (first_place + loaded_row) * ROTARY, loaded_row < count * HEADS)
    _fetch_keys(latent.index(0), rotary_key.index(0), latents, page, key, key_end, STRIDES, PAGE)
    page = gl.load(pages + (key + KEYS) // PAGE, key + KEYS < key_end, 0)

    last_key = first_position + (first_row + gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))) // HEADS
    last_key = gl.minimum(last_key, key_end - 1)
    column = key_start + gl.arange(0, KEYS, gl.SliceLayout(0, SCORES))
    acc, mass = gl.zeros([ROWS, RANK], gl.float32, OUTPUT), gl.zeros([ROWS, KEYS], gl.float32, SCORES)
    peak = gl.full([ROWS], -1e30, gl.float32, gl.SliceLayout(1, SCORES))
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
        new_peak = gl.maximum(peak, gl.max(scores, 1))
        weights, shrink = gl.exp2(scores - new_peak[:, None]), gl.exp2(peak - new_peak)
        peak, mass = new_peak, mass * shrink[:, None] + weights
        staged_weights.store(weights.to(dtype))
        acc *= gl.convert_layout(shrink, gl.SliceLayout(1, OUTPUT))[:, None]
        fence_async_shared()
        barrier()
        acc = warpgroup_mma(staged_weights, latent.index(now), acc)
    async_copy.wait_group(0)

    total = gl.convert_layout(gl.sum(mass, 1), gl.SliceLayout(1, OUTPUT))
    acc *= (1 / total)[:, None]
    row = first_row + gl.arange(0, ROWS, gl.SliceLayout(1, OUTPUT))
    live, channel = row < count * HEADS, gl.arange(0, RANK, gl.SliceLayout(0, OUTPUT))[None, :]
    if split >= 0:
        place = (gl.load(spans + 2 * (first_token + row // HEADS), live, 0) + split).to(gl.int64) * HEADS + row % HEADS
        gl.store(partial_outputs + place[:, None] * RANK + channel, acc, live[:, None])
        gl.store(partial_lse + place, gl.convert_layout(peak, gl.SliceLayout(1, OUTPUT)) + gl.log2(total), live)
    else:
        gl.store(out + (first_place + row)[:, None] * RANK + channel, acc.to(dtype), live[:, None])
