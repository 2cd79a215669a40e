"""The gated delta rule with a decay per channel. One kernel walks a request's tokens, with its state in registers."""

import triton
import triton.language as tl
from torch import Tensor

from modeling.kernels.triton.activation import softplus
from modeling.kernels.triton.conv import load_item
from modeling.kernels.triton.delta_rule import Gates, Heads
from modeling.kernels.triton.launch import await_inputs, block, chained, packed


@triton.jit
def _token_scan(
    qkv, b, a, a_bias, log_rate, memory, out, items, rows, b_stride, a_stride,
    KEY_HEADS: tl.constexpr, VALUE_HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    BLOCK_K: tl.constexpr, BLOCK_V: tl.constexpr, CHAINED: tl.constexpr,
):  # fmt: skip
    row, first, _, length, resumes = load_item(items, rows, tl.program_id(0))
    head = tl.program_id(1)
    i, j = tl.arange(0, BLOCK_K), tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    cells, inside = memory + ((row * VALUE_HEADS + head) * K + i[:, None]) * V + j, (i < K)[:, None] & (j < V)
    key_channel = head // (VALUE_HEADS // KEY_HEADS) * K + i
    rate, shift = tl.exp(tl.load(log_rate + head).to(tl.float32)), tl.load(a_bias + head * K + i, i < K, 0.0)
    await_inputs(CHAINED)

    s = tl.load(cells, inside & resumes, 0.0)
    for place in range(length):
        token = first + place
        own = qkv + token * (2 * KEY_HEADS * K + VALUE_HEADS * V)
        q = tl.load(own + key_channel, i < K, 0.0).to(tl.float32)[:, None]
        k = tl.load(own + KEY_HEADS * K + key_channel, i < K, 0.0).to(tl.float32)[:, None]
        v = tl.load(own + 2 * KEY_HEADS * K + head * V + j, j < V, 0.0).to(tl.float32)
        beta = tl.sigmoid(tl.load(b + token * b_stride + head).to(tl.float32))
        step = softplus(tl.load(a + token * a_stride + head * K + i, i < K, 0.0).to(tl.float32) + shift)
        s *= tl.exp(-rate * step)[:, None]
        s += k * (beta * (v - tl.sum(k * s, 0)))[None, :]
        tl.store(out + (token * VALUE_HEADS + head) * V + j, tl.sum(q * s, 0) * K**-0.5, j < V)
    tl.store(cells, s, inside)


def token_scan(
    qkv: Tensor, gates: Gates, memory: Tensor, out: Tensor, items: Tensor, rows: Tensor, heads: Heads
) -> None:
    """Advance `memory` [rows, value heads, key size, value size] through the requests in `items`."""
    b, a, columns = packed(gates.b), packed(gates.a), min(block(heads.value_dim), 16)
    _token_scan[len(items), heads.value_heads, triton.cdiv(heads.value_dim, columns)](
        qkv, b, a, gates.a_bias, gates.log_rate, memory, out, items, rows, b.stride(0), a.stride(0),
        *heads, block(heads.key_dim), columns, num_warps=1, **chained(qkv.device),
    )  # fmt: skip
