"""Gated attention: GQA with a sigmoid gate on its output."""

from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch, RadixAttention
from modeling.kernels.reference.gate import sigmoid_gate
from modeling.layers.dispatch import KernelOp
from modeling.layers.linear import Linear
from modeling.layers.norm import Norm


class GatedAttention(nn.Module):
    """o_proj(attention(q_norm(q), k_norm(k), v) * sigmoid(gate)). Each head of q_proj is [q | gate]."""

    sigmoid_gate = KernelOp(sigmoid_gate)

    def __init__(
        self,
        hidden: int,
        spec: AttentionSpec,
        q_norm: Norm | None = None,
        k_norm: Norm | None = None,
        bias: bool = False,
    ) -> None:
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
        if self.q_norm and self.k_norm:
            q, k = self.q_norm(q), self.k_norm(k.unflatten(1, (-1, size)))
        y = self.attention(q, k, v, batch)
        return self.o_proj(self.sigmoid_gate(y.view(gate.shape), gate).flatten(1), residual=residual)
