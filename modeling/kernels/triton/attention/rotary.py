"""RoPE, fused with the KV cache write."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.reference.qkv_norm import QKNorm
from modeling.kernels.triton.fp8 import narrow
from modeling.kernels.triton.launch import gpu_info, pdl, pdl_wait, pow2, row_major


class Rotary(NamedTuple):
    frequencies: Tensor
    mscale: float
    adjacent: bool
    offset: int
    long: Tensor | None = None
    """[tokens], 0 or 1, for LongRoPE. With it, `frequencies` holds two sets end to end, and this picks each token's."""
    axes: Tensor | None = None
    """[pairs], for M-RoPE. With it, positions are a contiguous [3, tokens], and this picks each pair's."""

    @property
    def pairs(self) -> int:
        return len(self.frequencies) // (1 if self.long is None else 2)


@triton.jit
def _fast_cos_sin(angle):
    """Cosine and sine to about 1e-6, by NVIDIA's instructions. They need a small angle, so whole turns are removed."""
    turns = tl.floor(angle * 0.15915494309189535 + 0.5)
    reduced = tl.fma(turns, 1.7484555314695172e-07, tl.fma(turns, -6.2831854820251465, angle))
    asm: tl.constexpr = "cos.approx.f32 $0, $2; sin.approx.f32 $1, $2;"
    return tl.inline_asm_elementwise(asm, "=&f,=&f,f", [reduced], (tl.float32, tl.float32), is_pure=True, pack=1)


def has_fast_cos_sin(q: Tensor) -> bool:
    return q.itemsize == 2 and gpu_info(q.device).ampere


@triton.jit
def cos_sin(
    token, positions, frequencies, long, axes,
    PAIRS: tl.constexpr, MSCALE: tl.constexpr, BLOCK_P: tl.constexpr, FAST: tl.constexpr,
):  # fmt: skip
    pair = tl.arange(0, BLOCK_P)
    if long is not None:
        frequencies += tl.load(long + token) * PAIRS
    if axes is not None:
        positions += tl.load(axes + pair, pair < PAIRS, 0).to(tl.int32) * tl.num_programs(0)
    angle = tl.load(positions + token).to(tl.float32) * tl.load(frequencies + pair, pair < PAIRS, 0.0)
    if FAST:
        cos, sin = _fast_cos_sin(angle)
    else:
        cos, sin = tl.cos(angle), tl.sin(angle)
    return (cos * MSCALE)[None, :], (sin * MSCALE)[None, :]


@triton.jit
def load_pairs(heads, in_bounds, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, BLOCK_P: tl.constexpr):
    """Both members of each pair, for `heads` [H, 1] that point at the first RoPE channel."""
    if ADJACENT:
        channel = tl.arange(0, 2 * BLOCK_P)[None, :]
        x = tl.load(heads + channel, in_bounds & (channel < 2 * PAIRS), 0.0).to(tl.float32)
        a, b = tl.split(tl.reshape(x, (heads.shape[0], BLOCK_P, 2)))
    else:
        pair = tl.arange(0, BLOCK_P)[None, :]
        a = tl.load(heads + pair, in_bounds & (pair < PAIRS), 0.0).to(tl.float32)
        b = tl.load(heads + PAIRS + pair, in_bounds & (pair < PAIRS), 0.0).to(tl.float32)
    return a, b


@triton.jit
def load_gains(weight, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, BLOCK_P: tl.constexpr):
    """A QK-norm's weight for `load_rotated`. Without one, any values."""
    if weight is None:
        return 1.0, 1.0
    else:
        return load_pairs(weight + tl.zeros((1, 1), tl.int32), tl.full((1, 1), True, tl.int1), PAIRS, ADJACENT, BLOCK_P)


@triton.jit
def load_rotated(
    heads, in_bounds, cos, sin, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, BLOCK_P: tl.constexpr,
    gains=None, EPS: tl.constexpr = None,
):  # fmt: skip
    """As `load_pairs`, after RoPE. With EPS, an RMSNorm comes first, and the pairs must be the whole head."""
    a, b = load_pairs(heads, in_bounds, PAIRS, ADJACENT, BLOCK_P)
    if EPS is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1) / (2 * PAIRS) + EPS)[:, None]
        a, b = a * scale * gains[0], b * scale * gains[1]
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def join_pairs(a, b, ADJACENT: tl.constexpr):
    """The inverse of `load_pairs`. Unless ADJACENT, the pairs must fill their block."""
    both = tl.join(a, b)
    if not ADJACENT:
        both = tl.permute(both, (0, 2, 1))
    return tl.reshape(both, (a.shape[0], 2 * a.shape[1]))


@triton.jit
def _store_rotated(heads, in_bounds, a, b, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, BLOCK_P: tl.constexpr):
    a, b = narrow(a, heads.dtype.element_ty), narrow(b, heads.dtype.element_ty)
    if ADJACENT:
        channel = tl.arange(0, 2 * BLOCK_P)[None, :]
        tl.store(heads + channel, join_pairs(a, b, ADJACENT), in_bounds & (channel < 2 * PAIRS))
    else:
        pair = tl.arange(0, BLOCK_P)[None, :]
        tl.store(heads + pair, a, in_bounds & (pair < PAIRS))
        tl.store(heads + PAIRS + pair, b, in_bounds & (pair < PAIRS))


@triton.jit
def _apply_rope_and_store(
    q, k, v, q_out, keys, values, positions, slots, frequencies, long, axes, q_weight, k_weight,
    q_stride, k_stride, v_stride, EPS: tl.constexpr,
    K_STRIDES: tl.constexpr, V_STRIDES: tl.constexpr, PAGE: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, V_DIM: tl.constexpr,
    PAIRS: tl.constexpr, MSCALE: tl.constexpr, ADJACENT: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_KV: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr, BLOCK_V: tl.constexpr,
    FAST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    kv_head = tl.program_id(1) * BLOCK_KV + tl.arange(0, BLOCK_KV)[:, None]
    slot = token if slots is None else tl.load(slots + token).to(tl.int64)
    is_head, is_kv_head = head < HEADS, (kv_head < KV_HEADS) & (slot >= 0)
    q_from, k_from = q + token * q_stride + head * DIM, k + token * k_stride + kv_head * DIM
    k_to = keys + slot // PAGE * K_STRIDES[0] + slot % PAGE * K_STRIDES[1] + kv_head.to(tl.int64) * K_STRIDES[2]
    v_to = values + slot // PAGE * V_STRIDES[0] + slot % PAGE * V_STRIDES[1] + kv_head.to(tl.int64) * V_STRIDES[2]
    if PAIRS > 0:
        q_to = q_out + (token * HEADS + head) * DIM
        cos, sin = cos_sin(token, positions, frequencies, long, axes, PAIRS, MSCALE, BLOCK_P, FAST)
        q_gains, k_gains = (
            load_gains(q_weight, PAIRS, ADJACENT, BLOCK_P),
            load_gains(k_weight, PAIRS, ADJACENT, BLOCK_P),
        )
    pdl_wait(PDL, SHORT_KERNEL=True)

    v_channel = tl.arange(0, BLOCK_V)[None, :]
    is_value = is_kv_head & (v_channel < V_DIM)
    value = tl.load(v + token * v_stride + kv_head * V_DIM + v_channel, is_value)
    if PAIRS > 0:
        qa, qb = load_rotated(q_from + OFFSET, is_head, cos, sin, PAIRS, ADJACENT, BLOCK_P, q_gains, EPS)
        ka, kb = load_rotated(k_from + OFFSET, is_kv_head, cos, sin, PAIRS, ADJACENT, BLOCK_P, k_gains, EPS)
        _store_rotated(q_to + OFFSET, is_head, qa, qb, PAIRS, ADJACENT, BLOCK_P)
        _store_rotated(k_to + OFFSET, is_kv_head, ka, kb, PAIRS, ADJACENT, BLOCK_P)
    tl.store(v_to + v_channel, narrow(value, values.dtype.element_ty), is_value)
    if 2 * PAIRS < DIM:
        channel = tl.arange(0, BLOCK_D)[None, :]
        unrotated = (channel < OFFSET) | ((channel >= OFFSET + 2 * PAIRS) & (channel < DIM))
        key = tl.load(k_from + channel, is_kv_head & unrotated)
        tl.store(k_to + channel, narrow(key, keys.dtype.element_ty), is_kv_head & unrotated)
        if PAIRS > 0:
            tl.store(q_to + channel, tl.load(q_from + channel, is_head & unrotated), is_head & unrotated)


def apply_rope_and_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor,
    values: Tensor,
    positions: Tensor,
    slots: Tensor | None,
    rotary: Rotary | None,
    norm: QKNorm | None = None,
) -> Tensor:
    """Apply RoPE to q and k, write k and v to `slots` of the KV cache [pages, page size, heads, size]. Returns q.

    `norm` comes before RoPE, which must then cover the whole head. A negative slot is not written, and without
    `slots` token i has slot i.
    """
    q_weight, k_weight, eps = norm or (None, None, None)
    q, k, v = row_major(q), row_major(k), row_major(v)
    (tokens, heads, dim), (_, kv_heads, v_dim) = q.shape, v.shape
    q_out = q if rotary is None else torch.empty(q.shape, dtype=q.dtype, device=q.device)
    frequencies, mscale, adjacent, offset, long, axes = rotary or (None, 1.0, False, 0, None, None)
    pairs = rotary.pairs if rotary else 0
    block_heads = min(pow2(heads), max(4096 // pow2(dim), 1))
    programs = triton.cdiv(heads, block_heads)
    _apply_rope_and_store[tokens, programs](
        q, k, v, q_out, keys, values, positions, slots, frequencies, long, axes, q_weight, k_weight,
        q.stride(0), k.stride(0), v.stride(0), eps,
        keys.stride()[:3], values.stride()[:3], keys.shape[1], heads, kv_heads, dim, v_dim,
        pairs, mscale, adjacent, offset,
        block_heads, pow2(triton.cdiv(kv_heads, programs)), pow2(max(pairs, 1)), pow2(dim), pow2(v_dim),
        has_fast_cos_sin(q), **pdl(q.device),
    )  # fmt: skip
    return q_out


@triton.jit
def _apply_rope(
    q, out, slots, positions, frequencies, long, axes, weight, stride,
    EPS: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
    PAIRS: tl.constexpr, MSCALE: tl.constexpr, ADJACENT: tl.constexpr, OFFSET: tl.constexpr,
    BLOCK_H: tl.constexpr, BLOCK_P: tl.constexpr, BLOCK_D: tl.constexpr, FAST: tl.constexpr, PDL: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    slot = token if slots is None else tl.load(slots + token)
    source, target = q + token * stride + head * DIM, out + (slot * HEADS + head) * DIM
    gains = load_gains(weight, PAIRS, ADJACENT, BLOCK_P)
    cos, sin = cos_sin(token, positions, frequencies, long, axes, PAIRS, MSCALE, BLOCK_P, FAST)
    pdl_wait(PDL, SHORT_KERNEL=True)
    a, b = load_rotated(source + OFFSET, head < HEADS, cos, sin, PAIRS, ADJACENT, BLOCK_P, gains, EPS)
    _store_rotated(target + OFFSET, head < HEADS, a, b, PAIRS, ADJACENT, BLOCK_P)
    if 2 * PAIRS < DIM:
        channel = tl.arange(0, BLOCK_D)[None, :]
        unrotated = (head < HEADS) & ((channel < OFFSET) | ((channel >= OFFSET + 2 * PAIRS) & (channel < DIM)))
        tl.store(target + channel, tl.load(source + channel, unrotated), unrotated)


def apply_rope(
    q: Tensor, positions: Tensor, rotary: Rotary, norm: QKNorm | None = None, into: tuple[Tensor, Tensor] | None = None
) -> Tensor:
    """Apply `norm` and RoPE to queries [tokens, heads, size] that come without keys.

    `into` is a contiguous tensor of such entries, and the int64 slot in it of each token.
    """
    q, (out, slots) = row_major(q), into or (q.new_empty(q.shape), None)
    weight, _, eps = norm or (None, None, None)
    tokens, heads, dim = q.shape
    block_heads = min(pow2(heads), max(1024 // pow2(dim), 1))
    _apply_rope[tokens, triton.cdiv(heads, block_heads)](
        q, out, slots, positions, rotary.frequencies, rotary.long, rotary.axes, weight, q.stride(0), eps, heads, dim,
        rotary.pairs, rotary.mscale, rotary.adjacent, rotary.offset,
        block_heads, pow2(rotary.pairs), pow2(dim), has_fast_cos_sin(q), **pdl(q.device),
    )  # fmt: skip
    return out
