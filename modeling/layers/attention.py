"""Multi-head, grouped-query and multi-query attention (MHA, GQA, MQA): the projections around a RadixAttention."""

from collections.abc import Mapping

from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch, RadixAttention
from modeling.kernels.reference.qkv_norm import QKNorm
from modeling.layers.elementwise import QKVNorm
from modeling.layers.linear import Linear, Size
from modeling.layers.norm import Norm, RMSNorm
from modeling.layers.user_hooks import is_hooked


class SelfAttention(nn.Module):
    """o_proj(attention(q_proj(x), k_proj(x), v_proj(x))). Subclasses change q, k and v by overriding `project`.

    `gates` are further outputs of the same projection, for a subclass with a `forward` of its own.
    """

    def __init__(
        self,
        hidden: int,
        spec: AttentionSpec,
        bias: bool = False,
        output_bias: bool | None = None,
        gates: Mapping[str, Size] | None = None,
    ) -> None:
        super().__init__()
        segments = {
            "q_proj": (spec.heads, spec.head_dim),
            "k_proj": (spec.kv_heads, spec.head_dim),
            "v_proj": (spec.kv_heads, spec.value_dim),
            **(gates or {}),
        }
        self.qkv_proj = Linear(hidden, segments, "column", bias)
        self.attention = RadixAttention(spec)
        self.o_proj = Linear((spec.heads, spec.value_dim), hidden, "row", bias if output_bias is None else output_bias)

    def project(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, ...]:
        return self.qkv_proj.split(self.qkv_proj(x, norm))

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        return self.o_proj(self.attention(*self.project(x, norm), batch), residual=residual)


class NormedAttention(SelfAttention):
    """Self-attention with QK-norm: a norm on each query head and each key head, before RoPE."""

    def __init__(
        self,
        hidden: int,
        spec: AttentionSpec,
        q_norm: Norm,
        k_norm: Norm,
        bias: bool = False,
        output_bias: bool | None = None,
        gates: Mapping[str, Size] | None = None,
    ) -> None:
        super().__init__(hidden, spec, bias, output_bias, gates)
        self.q_norm, self.k_norm = q_norm, k_norm
        plain = all(type(norm) is RMSNorm and norm.weight.dim() == 1 and not norm.offset for norm in (q_norm, k_norm))
        self.fused_norms = QKVNorm(spec.head_dim, q_norm.eps) if plain and q_norm.eps == k_norm.eps else None

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        if type(self).project is not NormedAttention.project:
            return super().forward(x, batch, norm, residual)
        q, k, v = super().project(x, norm)
        return self.o_proj(self.attend(q, k, v, batch), residual=residual)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, batch: ForwardBatch) -> Tensor:
        """QK-norm and attention, in the backend's own kernel if it has one for both."""
        plain = type(self.attention) is RadixAttention and not is_hooked(self.q_norm, self.k_norm, self.attention)
        if not (plain and self.fused_norms and self.attention.fuses_qk_norm):
            return self.attention(*self._normed(q, k), v, batch)
        qk_norm = QKNorm(self.q_norm.weight, self.k_norm.weight, self.fused_norms.eps)
        return self.attention.with_qk_norm(q, k, v, qk_norm, batch)

    def project(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, ...]:
        q, k, v = super().project(x, norm)
        return *self._normed(q, k), v

    def _normed(self, q: Tensor, k: Tensor) -> tuple[Tensor, ...]:
        heads = (-1, self.attention.spec.head_dim)
        if self.fused_norms and not is_hooked(self.q_norm, self.k_norm):
            return self.fused_norms(q, k, weights=(self.q_norm.weight, self.k_norm.weight))
        return self.q_norm(q.unflatten(1, heads)), self.k_norm(k.unflatten(1, heads))


class FullWidthNormedAttention(SelfAttention):
    """Self-attention with one RMSNorm across all query heads and one across all key heads, as in OLMo 2."""

    def __init__(self, hidden: int, spec: AttentionSpec, eps: float, bias: bool = False) -> None:
        super().__init__(hidden, spec, bias)
        self.q_norm, self.k_norm = RMSNorm(spec.heads * spec.head_dim, eps), RMSNorm(spec.kv_heads * spec.head_dim, eps)

    def project(self, x: Tensor, norm: Norm | None) -> tuple[Tensor, ...]:
        q, k, v = super().project(x, norm)
        return self.q_norm(q), self.k_norm(k), v


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """ALiBi's slopes: a geometric series for a power of two of heads, and the steps between for any further heads."""
    whole = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * whole + 1, 2), *range(1, 2 * (heads - whole), 2)]
    return tuple(2 ** (-4 * step / whole) for step in steps)
