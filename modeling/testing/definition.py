"""RoPE and attention as their specs describe them, in float64 on one whole sequence."""

import torch
from torch import Tensor

from modeling.attention import AttentionSpec, RotarySpec


def rotated(x: Tensor, rotary: RotarySpec, positions: Tensor | None = None) -> Tensor:
    """RoPE on x [tokens, heads, size]. Positions count from 0, unless they are given: [tokens], or [3, tokens]."""
    pair, x = torch.arange(rotary.width // 2), x.clone()
    a, b = (2 * pair, 2 * pair + 1) if rotary.adjacent else (pair, pair + len(pair))
    a, b = a + rotary.offset, b + rotary.offset
    positions = torch.arange(len(x)) if positions is None else positions
    by_pair = positions[:, None] if positions.dim() == 1 else positions[list(rotary.axes or ())].T
    angles = by_pair[:, None] * torch.tensor(rotary.frequencies)  # float32, as the models have them
    turned = torch.complex(x[..., a], x[..., b]) * rotary.mscale * torch.exp(1j * angles.double())
    x[..., a], x[..., b] = turned.real, turned.imag
    return x


def cached(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """What a cache of `dtype` keeps of x: the nearest finite value."""
    return x if dtype is None else x.float().clamp(-(top := torch.finfo(dtype).max), top).to(dtype).to(x.dtype)


def softmax(scores: Tensor, visible: Tensor, sinks: Tensor | None = None) -> Tensor:
    """scores [heads, queries, keys] to weights. `sinks` [heads] join each sum."""
    weights = torch.where(visible, scores.exp(), 0)
    return weights / (weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.double().exp()[:, None, None]))


def attention(
    spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None = None, positions: Tensor | None = None
) -> Tensor:
    """q, k, v and the result are [tokens, heads, size]. With `positions`, the result has only those tokens."""
    positions = torch.arange(len(q)) if positions is None else positions
    q, k, v = q[positions].double(), k.double(), v.double()
    if spec.rotary:
        q, k = rotated(q, spec.rotary, positions), rotated(k, spec.rotary)
    k, v = (cached(x, spec.cache_dtype).repeat_interleave(spec.heads // spec.kv_heads, 1) for x in (k, v))
    distance = positions[:, None] - torch.arange(len(k))
    scores = torch.einsum("qhd,khd->hqk", q, k) * spec.scale
    if spec.soft_cap:
        scores = spec.soft_cap * (scores / spec.soft_cap).tanh()
    if spec.alibi:
        scores = scores - torch.tensor(spec.alibi, dtype=torch.float64)[:, None, None] * distance
    visible = (distance >= 0) & (distance < (spec.window or len(k)))
    return torch.einsum("hqk,khd->qhd", softmax(scores, visible, sinks), v)


def convolution(x: Tensor, conv_weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Causal and depthwise. x is [tokens, channels] and `conv_weight` [channels, taps]."""
    kernel_size = conv_weight.shape[1]
    output = (torch.cat([x.new_zeros(kernel_size - 1, x.shape[1]), x]).unfold(0, kernel_size, 1) * conv_weight).sum(-1)
    return output if bias is None else output + bias
