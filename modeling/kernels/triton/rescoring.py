"""`rescore` in Triton: a program finds one candidate, and computes its logit."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.rescoring import CANDIDATES
from modeling.kernels.triton.launch import pdl, pdl_wait, pow2, row_major


@triton.jit
def _rescore(
    logits, hidden, weight, logits_stride, hidden_stride, weight_stride,
    VOCABULARY: tl.constexpr, SIZE: tl.constexpr, CANDIDATES: tl.constexpr, RIVALS: tl.constexpr, BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):  # fmt: skip
    remainder, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    token, channel = tl.arange(0, RIVALS) * CANDIDATES + remainder, tl.arange(0, BLOCK)
    logits += row * logits_stride
    pdl_wait(PDL, SHORT_KERNEL=True)
    x = tl.load(hidden + row * hidden_stride + channel, channel < SIZE, 0.0).to(tl.float32)
    estimates = tl.load(logits + token, token < VOCABULARY, float("-inf")).to(tl.float32)
    best = tl.min(tl.where(estimates == tl.max(estimates), token, VOCABULARY)).to(tl.int64)
    head_row = tl.load(weight + best * weight_stride + channel, (channel < SIZE) & (best < VOCABULARY), 0.0)
    tl.store(logits + best, tl.sum(x * head_row.to(tl.float32)), best < VOCABULARY)


def rescore(logits: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    hidden, (rows, vocabulary), size = row_major(hidden), logits.shape, hidden.shape[1]
    _rescore[CANDIDATES, rows](
        logits, hidden, weight, logits.stride(0), hidden.stride(0), weight.stride(0),
        vocabulary, size, CANDIDATES, pow2(triton.cdiv(vocabulary, CANDIDATES)), pow2(size),
        num_warps=8, **pdl(logits.device),
    )  # fmt: skip
    return logits
