"""Prefill attention for Hopper, in Gluon. It takes the work items of `paged.attend`, and gives the same results.

One program stays on each SM and walks the work list. Four of its warps gather queries, keys and values into
shared memory. Two groups of four take 64 rows each, and compute a block's softmax while the tensor cores multiply the
previous block by its values. Plain Triton cannot express that overlap.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma, warpgroup_mma_wait

from modeling.kernels.triton.attention.paged import FIELDS, Partials
from modeling.kernels.triton.gluon_names import async_load, barrier
from modeling.kernels.triton.launch import LOG2E, gdc_launch_dependents, gpu_info, row_major

HALF = gl.constexpr(64)
KEYS = gl.constexpr(128)
RING = gl.constexpr(5)
"""Buffers for blocks of keys and of values, which take turns."""
HALVES = gl.constexpr(4)
"""Buffers for the query halves of this work item and the next. An item's output is staged in its query buffer."""


@gluon.jit
def _task(items, wave, tasks, KV_HEADS: gl.constexpr):
    """This program's item and KV head in a round. Rounds change direction, which evens out a list sorted by length."""
    offs = gl.where(wave % 2 == 0, gl.program_id(0), gl.num_programs(0) - 1 - gl.program_id(0))
    task = wave * gl.num_programs(0) + offs
    item = items + gl.minimum(task, tasks - 1) // KV_HEADS * FIELDS
    return item, task % KV_HEADS, gl.where(task < tasks, gl.load(item + 1), 0)


@gluon.jit
def _fill(buffers, full, empty, index, pointers, SIZE: gl.constexpr):
    """Copy into the `index`-th buffer ever used of a ring, once its last readers are done."""
    mbarrier.wait(empty.index(index % SIZE), (index // SIZE + 1) % 2)
    async_load(buffers.index(index % SIZE), pointers)
    async_copy.mbarrier_arrive(full.index(index % SIZE), increment_count=False)


@gluon.jit
def _filled(buffers, full, index, SIZE: gl.constexpr):
    mbarrier.wait(full.index(index % SIZE), index // SIZE % 2)
    return buffers.index(index % SIZE)


@gluon.jit
def _release(empty, index, SIZE: gl.constexpr):
    barrier()
    mbarrier.arrive(empty.index(index % SIZE))


@gluon.jit
def _gather(
    queries, blocks, items, tasks, sources,
    STRIDES: gl.constexpr, PAGE: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr,
):  # fmt: skip
    """Blocks go from the last to the first. Rows and keys past the end repeat the last one, so nothing is masked."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [256 // DIM, DIM // 8], [4, 1], [1, 0])
    channel = gl.arange(0, DIM, gl.SliceLayout(0, layout))[None, :]
    q, keys, values, pages, q_stride = sources
    halves, used = 0, 0
    for wave in range(gl.cdiv(tasks, gl.num_programs(0))):
        item, kv_head, count = _task(items, wave, tasks, KV_HEADS)
        if count > 0:
            first_token, item_pages = gl.load(item), pages + gl.load(item + 3)
            key_start, key_end = gl.load(item + 4), gl.load(item + 5)
            key = key_start + gl.arange(0, KEYS, gl.BlockedLayout([1], [32], [4], [0]))
            last = (key_end - key_start - 1) // KEYS
            # Each thread looks up one key, a block ahead.
            page = gl.load(item_pages + gl.minimum(key + last * KEYS, key_end - 1).to(gl.uint32) // PAGE)
            for half in range(2):
                row = half * HALF + gl.arange(0, HALF, gl.SliceLayout(1, layout))
                token = (first_token + gl.minimum(row // GROUP, count - 1)).to(gl.int64)
                rows = q + token * q_stride + (kv_head * GROUP + row % GROUP) * DIM
                _fill(*queries, halves + half, rows[:, None] + channel, HALVES)
            halves += 2
            head = kv_head.to(gl.int64) * STRIDES[2] + channel
            for block in range(last, -1, -1):
                offs = gl.minimum(key + block * KEYS, key_end - 1).to(gl.uint32) % PAGE
                rows = gl.convert_layout(page.to(gl.int64) * STRIDES[0] + offs * STRIDES[1], gl.SliceLayout(1, layout))
                page = gl.load(item_pages + (key + gl.maximum(block - 1, 0) * KEYS).to(gl.uint32) // PAGE, block > 0)
                _fill(*blocks, used, keys + head + rows[:, None], RING)
                _fill(*blocks, used + 1, values + head + rows[:, None], RING)
                used += 2
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _softmax(scores, running_max, exp_sum, visible, FACTOR: gl.constexpr):
    """One step of an online softmax in base 2. Each row sees its first `visible` keys, or with None, all of them."""
    if visible is not None:
        key = gl.arange(0, KEYS, gl.SliceLayout(0, scores.type.layout))
        scores = gl.where(key[None, :] < visible[:, None], scores, float("-inf"))
    new_max = gl.maximum(running_max, gl.max(scores, 1) * FACTOR)
    weights, rescale = gl.exp2(scores * FACTOR - new_max[:, None]), gl.exp2(running_max - new_max)
    return weights, rescale, new_max, exp_sum * rescale + gl.sum(weights, 1)


@gluon.jit
def _start_scores(query, blocks, used):
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16])
    keys = _filled(blocks[0], blocks[1], used, RING).permute((1, 0))
    return warpgroup_mma(query, keys, gl.zeros([HALF, KEYS], gl.float32, layout), use_acc=False, is_async=True)


@gluon.jit
def _operand(weights, acc, like):
    """The weights as a 16-bit operand. A plain cast is moved past the next scores, which overflows the registers."""
    asm: gl.constexpr = "cvt.rn.bf16x2.f32 $0, $2, $1;" if like.dtype == gl.bfloat16 else "cvt.rn.f16x2.f32 $0, $2, $1;"
    rounded = gl.inline_asm_elementwise(asm, "=r,r,r", [weights], like.dtype, is_pure=False, pack=2)
    return gl.convert_layout(rounded, gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def _step(acc, weights, running_max, exp_sum, query, blocks, used, visible, FACTOR: gl.constexpr):
    """Score the keys in buffer `used`, and add the previous block's `weights` times its values to `acc`."""
    operand = _operand(weights, acc, query)
    scores = _start_scores(query, blocks, used)
    acc = warpgroup_mma(operand, _filled(blocks[0], blocks[1], used - 1, RING), acc, is_async=True)
    scores = warpgroup_mma_wait(1, deps=[scores])
    _release(blocks[2], used, RING)
    weights, rescale, running_max, exp_sum = _softmax(scores, running_max, exp_sum, visible, FACTOR)
    # This wait returns at once. Its branch keeps the assembler from moving the softmax after the next one.
    mbarrier.wait(blocks[1].index((used - 1) % RING), (used - 1) // RING % 2)
    acc = warpgroup_mma_wait(0, deps=[acc])
    _release(blocks[2], used - 1, RING)
    acc *= gl.convert_layout(rescale, gl.SliceLayout(1, acc.type.layout))[:, None]
    return acc, weights, running_max, exp_sum


@gluon.jit
def _offsets(
    layout: gl.constexpr, first_token, count, kv_head, GROUP: gl.constexpr, DIM: gl.constexpr, CONSUMER: gl.constexpr
):
    """The token and head of each row of a half, its channels, and which rows are real."""
    row, channel = gl.arange(0, HALF, gl.SliceLayout(1, layout)), gl.arange(0, DIM, gl.SliceLayout(0, layout))
    row += CONSUMER * HALF
    return first_token + row // GROUP, kv_head * GROUP + row % GROUP, channel[None, :], row // GROUP < count


@gluon.jit
def _compute(
    queries, blocks, items, tasks, results,
    KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, FACTOR: gl.constexpr, CONSUMER: gl.constexpr,
):  # fmt: skip
    by_score: gl.constexpr = gl.SliceLayout(1, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, KEYS, 16]))
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, DIM, 16])
    out, spans, partial_outputs, partial_lse = results
    halves, used = CONSUMER, 0
    for wave in range(gl.cdiv(tasks, gl.num_programs(0))):
        item, kv_head, count = _task(items, wave, tasks, KV_HEADS)
        if count > 0:
            first_token, first_position = gl.load(item), gl.load(item + 2)
            key_start, key_end, split = gl.load(item + 4), gl.load(item + 5), gl.load(item + 6)
            position = first_position + (CONSUMER * HALF + gl.arange(0, HALF, by_score)) // GROUP
            visible = gl.minimum(position + 1, key_end) - key_start
            last = gl.cdiv(key_end - key_start, KEYS) - 1
            unmasked = gl.minimum((gl.minimum(first_position + 1, key_end) - key_start) // KEYS, last)

            query = _filled(queries[0], queries[1], halves, HALVES)
            scores = warpgroup_mma_wait(0, deps=[_start_scores(query, blocks, used)])
            _release(blocks[2], used, RING)
            running_max, exp_sum = gl.full([HALF], -1e30, gl.float32, by_score), gl.zeros([HALF], gl.float32, by_score)
            weights, _, running_max, exp_sum = _softmax(scores, running_max, exp_sum, visible - last * KEYS, FACTOR)
            acc = gl.zeros([HALF, DIM], gl.float32, layout)
            for block in range(last - 1, unmasked - 1, -1):
                used += 2
                acc, weights, running_max, exp_sum = _step(
                    acc, weights, running_max, exp_sum, query, blocks, used, visible - block * KEYS, FACTOR
                )
            for _block in range(unmasked):
                used += 2
                acc, weights, running_max, exp_sum = _step(
                    acc, weights, running_max, exp_sum, query, blocks, used, None, FACTOR
                )
            acc = warpgroup_mma(_operand(weights, acc, query), _filled(blocks[0], blocks[1], used + 1, RING), acc)
            _release(blocks[2], used + 1, RING)

            by_row: gl.constexpr = gl.SliceLayout(1, layout)
            acc *= gl.convert_layout(1 / exp_sum, by_row)[:, None]
            if split >= 0:
                token, head, channel, valid = _offsets(layout, first_token, count, kv_head, GROUP, DIM, CONSUMER)
                offs = (gl.load(spans + 2 * token, valid, 0) + split).to(gl.int64) * (KV_HEADS * GROUP) + head
                gl.store(partial_outputs + offs[:, None] * DIM + channel, acc, valid[:, None])
                gl.store(partial_lse + offs, gl.convert_layout(running_max + gl.log2(exp_sum), by_row), valid)
            else:
                wide: gl.constexpr = gl.BlockedLayout([1, 8], [256 // DIM, DIM // 8], [4, 1], [1, 0])
                query.store(acc.to(query.dtype))
                barrier()
                tokens, heads, channels, kept = _offsets(wide, first_token, count, kv_head, GROUP, DIM, CONSUMER)
                rows = out + (tokens.to(gl.int64) * (KV_HEADS * GROUP) + heads) * DIM
                gl.store(rows[:, None] + channels, query.load(wide), kept[:, None])
            _release(queries[2], halves, HALVES)
            halves, used = halves + 2, used + 2


@gluon.jit
def _ring(dtype: gl.constexpr, SIZE: gl.constexpr, ROWS: gl.constexpr, DIM: gl.constexpr, NUM_CONSUMERS: gl.constexpr):
    """Buffers, the barriers that the gathering threads signal when one is full, and those that its readers signal."""
    buffers = gl.allocate_shared_memory(dtype, [SIZE, ROWS, DIM], gl.NVMMASharedLayout(128, 16, rank=2))
    full = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(SIZE):
        mbarrier.init(full.index(index), count=128)
        mbarrier.init(empty.index(index), count=NUM_CONSUMERS)
    return buffers, full, empty


@gluon.jit(do_not_specialize=["tasks"])
def _attend_hopper(
    q, keys, values, out, items, pages, spans, partial_outputs, partial_lse, q_stride, tasks,
    STRIDES: gl.constexpr, PAGE: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr,
    FACTOR: gl.constexpr,
):  # fmt: skip
    gdc_launch_dependents()  # Decoding requests can use the SMs that have no item.
    queries, blocks = _ring(q.dtype.element_ty, HALVES, HALF, DIM, 1), _ring(q.dtype.element_ty, RING, KEYS, DIM, 2)
    results = (out, spans, partial_outputs, partial_lse)
    sources = (q, keys, values, pages, q_stride)
    gl.warp_specialize(
        [
            (_compute, (queries, blocks, items, tasks, results, KV_HEADS, GROUP, DIM, FACTOR, 0)),
            (_compute, (queries, blocks, items, tasks, results, KV_HEADS, GROUP, DIM, FACTOR, 1)),
            (_gather, (queries, blocks, items, tasks, sources, STRIDES, PAGE, KV_HEADS, GROUP, DIM)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[224, 56],
    )


def attend(
    q: Tensor, keys: Tensor, values: Tensor, out: Tensor, items: Tensor, pages: Tensor, scale: float, partials: Partials
) -> None:
    """For items of up to 128 rows, heads of 64 or 128, and `keys` and `values` of one 16-bit dtype and layout."""
    q = row_major(q)
    _, page, kv_heads, dim = keys.shape
    tasks = len(items) * keys.shape[2]
    _attend_hopper[(min(tasks, gpu_info(q.device).sms),)](
        q, keys, values, out, items, pages, *partials, q.stride(0), tasks,
        keys.stride()[:3], page, kv_heads, q.shape[1] // kv_heads, dim, scale * LOG2E.value, maxnreg=168,
    )  # fmt: skip
