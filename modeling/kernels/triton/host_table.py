"""Rows of a table in pinned host memory, which the GPU reads itself. So the host never has to know the ids."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.launch import pow2


@triton.jit(do_not_specialize=["count"])
def _gather_rows(table, ids, out, count, rows, SIZE: tl.constexpr, BLOCK_R: tl.constexpr, BLOCK: tl.constexpr):
    index, channel = tl.program_id(0).to(tl.int64) * BLOCK_R + tl.arange(0, BLOCK_R)[:, None], tl.arange(0, BLOCK)
    row = tl.load(ids + index, index < count, -1).to(tl.int64)
    values = tl.load(table + row * SIZE + channel, (row >= 0) & (row < rows) & (channel < SIZE), 0)
    tl.store(out + index * SIZE + channel, values, (index < count) & (channel < SIZE))


def gather_rows(table: Tensor, ids: Tensor, device: torch.device) -> Tensor:
    (rows, size), count = table.shape, ids.numel()
    out, block = table.new_empty(*ids.shape, size, device=device), max(1024 // pow2(size), 1)
    _gather_rows[(triton.cdiv(count, block),)](table, ids.contiguous(), out, count, rows, size, block, pow2(size))
    return out
