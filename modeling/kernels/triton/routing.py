"""The MoE router in Triton: one kernel computes the logits, and one chooses and weights the top-k experts."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation
from modeling.kernels.reference.routing import Routes, Routing
from modeling.kernels.triton.activation import softplus
from modeling.kernels.triton.launch import INTERPRETED, gpu_info, pdl, pdl_wait, pow2
from modeling.kernels.triton.norm import fused_norm_args, is_fusable, normalise

FEW_LOGITS = 48 if INTERPRETED else 3072
"""Up to this many logits, a program for each is faster than a GEMM, which would leave most of the GPU idle."""


@triton.jit
def _few_logits(
    x, weight, norm_weight, normed, out, eps,
    EXPERTS: tl.constexpr, SIZE: tl.constexpr, NORM_WEIGHT_OFFSET: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    """With a `norm_weight`, every program normalises its token, and the first one keeps the result."""
    expert, token, channel = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    row = tl.load(weight + expert * SIZE + channel, channel < SIZE, 0.0)
    if norm_weight is not None:
        factor = tl.load(norm_weight + channel, channel < SIZE, 0.0).to(tl.float32) + NORM_WEIGHT_OFFSET
    pdl_wait(PDL, SHORT_KERNEL=True)
    values = tl.load(x + token * SIZE + channel, channel < SIZE, 0.0).to(tl.float32)
    if norm_weight is not None:
        values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps) * factor
        tl.store(normed + token * SIZE + channel, values, (channel < SIZE) & (expert == 0))
    tl.store(out + token * EXPERTS + expert, tl.sum(row.to(tl.float32) * values))


@triton.jit(do_not_specialize=["tokens"])
def _logits(x, weight, out, tokens, EXPERTS: tl.constexpr, SIZE: tl.constexpr, PDL: tl.constexpr):
    blocks: tl.constexpr = (EXPERTS + 31) // 32
    token = (tl.program_id(0) // blocks * 32 + tl.arange(0, 32)).to(tl.int64)[:, None]
    expert = (tl.program_id(0) % blocks * 32 + tl.arange(0, 32))[None, :]
    pdl_wait(PDL)
    total = tl.zeros((32, 32), tl.float32)
    for start in range(0, SIZE, 128):
        channel = start + tl.arange(0, 128)
        values = tl.load(x + token * SIZE + channel[None, :], (token < tokens) & (channel < SIZE)[None, :], 0.0)
        rows = tl.load(weight + expert * SIZE + channel[:, None], (expert < EXPERTS) & (channel < SIZE)[:, None], 0.0)
        total = tl.dot(values, rows, total, input_precision="ieee")
    tl.store(out + token * EXPERTS + expert, total, (token < tokens) & (expert < EXPERTS))


@triton.jit
def _within_best_groups(choice, TOP_GROUPS: tl.constexpr, GROUP_BEST: tl.constexpr):
    group, member = tl.arange(0, choice.shape[0]), tl.arange(0, choice.shape[1])[None, :]
    group_score, remaining = tl.zeros((choice.shape[0],), tl.float32), choice
    for _ in tl.static_range(GROUP_BEST):
        group_score += tl.max(remaining, 1)
        remaining = tl.where(member == tl.argmax(remaining, 1)[:, None], float("-inf"), remaining)
    tied = (group_score[None, :] == group_score[:, None]) & (group[None, :] < group[:, None])
    ahead = tl.sum(((group_score[None, :] > group_score[:, None]) | tied).to(tl.int32), 1)
    return tl.where((ahead < TOP_GROUPS)[:, None], choice, float("-inf"))


@triton.jit
def _choose(
    logits, bias, correction_bias, fixed_ids, ids, weights, EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr, SCORES: tl.constexpr, NORM: tl.constexpr, SCALE: tl.constexpr,
    GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, GROUP_BEST: tl.constexpr,
    BLOCK_G: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_K: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, members = tl.program_id(0).to(tl.int64), EXPERTS // GROUPS
    flat, offs = tl.arange(0, BLOCK_G * BLOCK_M), tl.arange(0, BLOCK_K)
    expert = flat // BLOCK_M * members + flat % BLOCK_M
    not_padding = (flat // BLOCK_M < GROUPS) & (flat % BLOCK_M < members)
    expert = tl.where(not_padding, expert, EXPERTS)
    pdl_wait(PDL, SHORT_KERNEL=True)

    scores = tl.load(logits + token * EXPERTS + expert, not_padding, float("-inf"))
    if bias is not None:
        scores += tl.load(bias + expert, not_padding, 0.0).to(tl.float32)
    if SCORES == "softmax":
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    elif SCORES == "sigmoid":
        scores = tl.sigmoid(scores)
    else:
        tl.static_assert(SCORES == "sqrt_softplus")
        scores = tl.sqrt(softplus(scores))

    if fixed_ids is None:
        choice = scores
        if correction_bias is not None:
            choice += tl.load(correction_bias + expert, not_padding, 0.0)
        # NaN must still choose real experts. It reaches the output through the weights.
        choice = tl.where(not_padding, tl.where(choice > -1e30, choice, -1e30), float("-inf"))
        if TOP_GROUPS < GROUPS:
            choice = _within_best_groups(tl.reshape(choice, (BLOCK_G, BLOCK_M)), TOP_GROUPS, GROUP_BEST)
            choice = tl.reshape(choice, (BLOCK_G * BLOCK_M,))
        chosen = tl.zeros((BLOCK_K,), tl.int32)
        bits = choice.to(tl.int32, bitcast=True)
        key = bits ^ (bits >> 31 & 0x7FFFFFFF)  # In the same order. A warp reduces integers in one instruction.
        for k in tl.static_range(TOP_K):
            best = tl.min(tl.where(key == tl.max(key), expert, EXPERTS))
            key, chosen = tl.where(expert == best, -0x7FFFFFFF, key), tl.where(offs == k, best, chosen)
    else:
        chosen = tl.load(fixed_ids + token * TOP_K + offs, offs < TOP_K, 0).to(tl.int32)

    is_chosen = (expert[None, :] == chosen[:, None]) & (offs < TOP_K)[:, None]
    top_weights = tl.sum(tl.where(is_chosen, scores[None, :], 0.0), 1)
    if NORM == 1:
        top_weights /= tl.sum(top_weights) + 1e-20
    elif NORM is not None:
        top_weights /= tl.exp(tl.log(tl.sum(tl.exp(tl.log(top_weights) * NORM))) / NORM) + 1e-20
    tl.store(ids + token * TOP_K + offs, chosen, offs < TOP_K)
    tl.store(weights + token * TOP_K + offs, top_weights * SCALE, offs < TOP_K)


def route(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    routing: Routing,
    correction_bias: Tensor | None = None,
    ids: Tensor | None = None,
    norm: Normalisation | None = None,
    few_logits: int = FEW_LOGITS,
) -> tuple[Tensor, Routes]:
    """With a `few_logits` of 0, one kernel computes the logits of any number of tokens."""
    x, launch = x.contiguous(), pdl(x.device)
    tokens, (experts, size) = len(x), weight.shape
    logits = x.new_empty(tokens, experts, dtype=torch.float32)
    if norm is not None and (logits.numel() > few_logits or not is_fusable(norm)):
        x, norm = normalise(x, norm), None
    normed = x if norm is None else torch.empty_like(x)
    if logits.numel() <= few_logits:
        norm_weight, eps, offset = fused_norm_args(norm)
        _few_logits[experts, tokens](
            x, weight, norm_weight, normed, logits, eps, experts, size, offset, pow2(size), **launch
        )
    elif few_logits and x.is_cuda and x.itemsize == 2 and x.dtype == weight.dtype and gpu_info(x.device).ampere:
        logits = torch.mm(x, weight.T, out_dtype=torch.float32)
    else:
        grid = (triton.cdiv(tokens, 32) * triton.cdiv(experts, 32),)
        _logits[grid](x.to(weight.dtype), weight, logits, tokens, experts, size, **launch)
    routes = Routes(x.new_empty(tokens, routing.top_k, dtype=torch.int32), logits.new_empty(tokens, routing.top_k))
    _choose[(tokens,)](
        logits, bias, correction_bias, None if ids is None else ids.contiguous(), *routes, experts, *routing,
        pow2(routing.groups), pow2(experts // routing.groups), pow2(routing.top_k), num_warps=1, **launch,
    )  # fmt: skip
    return normed, routes
