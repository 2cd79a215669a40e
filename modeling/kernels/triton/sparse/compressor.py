"""DeepSeek-V4's KV compressor in Triton: an online softmax pools tokens into entries. See `reference.compressor`."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pdl, pdl_wait, pow2, row_major


@triton.jit
def _softmax_pool(
    values, gates, bias, before, unfinished, rows, items, out, value_stride, gate_stride,
    RATIO: tl.constexpr, SPAN: tl.constexpr, SIZE: tl.constexpr, TOKENS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    item = items + tl.program_id(0) * 8
    request, first, count, position = tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3)
    entry, has_initial_state, closes = tl.load(item + 4), tl.load(item + 5) != 0, tl.load(item + 6) != 0
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_bounds = channel < SIZE
    offset = entry % SPAN * (3 * SIZE) + channel
    kept = unfinished + tl.load(rows + request).to(tl.int64) * (SPAN * 3 * SIZE) + offset
    old = kept if before is None else before + request * (SPAN * 3 * SIZE) + offset
    pdl_wait(PDL)

    running_max = tl.load(old, in_bounds & has_initial_state, float("-inf"))
    exp_sum = tl.load(old + SIZE, in_bounds & has_initial_state, 0.0)
    total = tl.load(old + 2 * SIZE, in_bounds & has_initial_state, 0.0)
    for start in range(0, count, TOKENS):
        offs = start + tl.arange(0, TOKENS)[:, None]
        token, valid = (first + offs).to(tl.int64), (offs < count) & in_bounds
        column = ((position + offs) // RATIO - entry + (SPAN - 1)) * SIZE + channel
        logits = tl.load(gates + token * gate_stride + column, valid, 0.0).to(tl.float32)
        logits += tl.load(bias + (position + offs) % RATIO * (SPAN * SIZE) + column, valid, 0.0).to(tl.float32)
        logits = tl.where(offs < count, logits, float("-inf"))
        new_max = tl.maximum(running_max, tl.max(logits, 0))
        weights, rescale = tl.exp(logits - new_max[None, :]), tl.exp(running_max - new_max)
        value = tl.load(values + token * value_stride + column, valid, 0.0).to(tl.float32)
        running_max = new_max
        exp_sum = exp_sum * rescale + tl.sum(weights, 0)
        total = total * rescale + tl.sum(weights * value, 0)
    tl.store(out + tl.program_id(0).to(tl.int64) * SIZE + channel, total / exp_sum, in_bounds)
    if not closes:
        tl.store(kept, running_max, in_bounds)
        tl.store(kept + SIZE, exp_sum, in_bounds)
        tl.store(kept + 2 * SIZE, total, in_bounds)


def softmax_pool(
    values: Tensor, gates: Tensor, bias: Tensor, unfinished: Tensor, rows: Tensor, items: Tensor, longest: int
) -> Tensor:
    values, gates = row_major(values), row_major(gates)
    _, span, _, size = unfinished.shape
    # One item may save an entry in the place that another has yet to resume from, unless requests add one token each.
    before = None if longest == 1 else unfinished.index_select(0, rows)
    out = unfinished.new_empty(len(items), size)
    columns = min(pow2(size), 256)
    _softmax_pool[len(items), triton.cdiv(size, columns)](
        values, gates, bias, before, unfinished, rows, items, out, values.stride(0), gates.stride(0),
        len(bias), span, size, 1 if longest == 1 else 8, columns, num_warps=1, **pdl(values.device),
    )  # fmt: skip
    return out
