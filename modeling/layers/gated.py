"""The two token mixers of gated hybrids: a recurrent one, and attention with a gate on its output."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch, RadixAttention, StatefulLayer
from modeling.attention.recurrent import RecurrentInputs, RecurrentSpec
from modeling.kernels.reference.gate import gated_norm, sigmoid_gate
from modeling.layers.linear import Linear, Size
from modeling.layers.norm import Norm, RMSNorm
from modeling.layers.twins import Twinned
from modeling.layers.weights import parameter


class GatedDeltaNet(nn.Module):
    """out_proj(norm(delta rule(q, k, v, b, a)) * silu(z)). `segments` name the projection to [q k v z b a]."""

    gated_norm = Twinned(gated_norm)

    def __init__(self, hidden: int, spec: RecurrentSpec, segments: Mapping[str, Size], eps: float) -> None:
        super().__init__()
        heads = spec.value_heads
        self.widths = [spec.channels, heads * spec.value_dim, heads, heads]
        self.in_proj = Linear(hidden, segments, "column")
        self.filters = parameter(spec.channels, 1, spec.taps)
        self.dt_bias = parameter(heads, dtype=torch.float32)
        self.A_log = parameter(heads, dtype=torch.float32)
        self.recurrence = StatefulLayer(spec)
        self.norm = RMSNorm(spec.value_dim, eps)
        self.out_proj = Linear((heads, spec.value_dim), hidden, "row")

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        mixed, z, b, a = self.in_proj(x, norm).split_with_sizes(self.widths, -1)
        y = self.recurrence.run(RecurrentInputs(mixed, self.filters[:, 0], b, a, self.dt_bias, self.A_log), batch)
        y = self.gated_norm(y, z.view(y.shape), self.norm.weight, self.norm.eps)
        return self.out_proj(y.flatten(1), residual=residual)


class GatedAttention(nn.Module):
    """o_proj(attention(q_norm(q), k_norm(k), v) * sigmoid(gate)). Each head of q_proj is [q | gate]."""

    sigmoid_gate = Twinned(sigmoid_gate)

    def __init__(self, hidden: int, spec: AttentionSpec, q_norm: Norm, k_norm: Norm, bias: bool = False) -> None:
        super().__init__()
        size = spec.head_dim
        segments = {"q_proj": (spec.heads, 2 * size), "k_proj": (spec.kv_heads, size), "v_proj": (spec.kv_heads, size)}
        self.qkv_proj = Linear(hidden, segments, "column", bias)
        self.q_norm, self.k_norm = q_norm, k_norm
        self.attention = RadixAttention(spec)
        self.o_proj = Linear((spec.heads, size), hidden, "row", bias)

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        size = self.attention.spec.head_dim
        q, k, v = self.qkv_proj.split(self.qkv_proj(x, norm))
        q, gate = q.unflatten(1, (-1, 2, size)).unbind(2)
        y = self.attention(self.q_norm(q), self.k_norm(k.unflatten(1, (-1, size))), v, batch)
        return self.o_proj(self.sigmoid_gate(y.view(gate.shape), gate).flatten(1), residual=residual)
