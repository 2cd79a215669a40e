"""Modules for small fused operations: a product, a gate, a soft cap, a scaled residual norm, and QK-norm."""

from torch import Tensor, nn

from modeling.kernels.reference.elementwise import product, scaled_residual_norm, soft_cap
from modeling.kernels.reference.gate import sigmoid_gate
from modeling.kernels.reference.qkv_norm import qkv_norm
from modeling.layers.dispatch import KernelOp
from modeling.layers.norm import RMSNorm


class Product(nn.Module):
    """x * factor, both [tokens, size]."""

    product = KernelOp(product)

    def forward(self, x: Tensor, factor: Tensor) -> Tensor:
        return self.product(x, factor)


class SigmoidGate(nn.Module):
    """x * sigmoid(gate), for x of [tokens, heads * size]. `gate` is [tokens, heads, size], or [tokens, heads, 1]."""

    sigmoid_gate = KernelOp(sigmoid_gate)

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        heads = x.view(*gate.shape[:2], -1)
        return self.sigmoid_gate(heads, gate.expand_as(heads)).flatten(1)


class SoftCap(nn.Module):
    """cap * tanh(logits / cap), in place where it can be. With no `cap`, the logits as they are."""

    soft_cap = KernelOp(soft_cap)

    def __init__(self, cap: float | None) -> None:
        super().__init__()
        self.cap = cap

    def forward(self, logits: Tensor) -> Tensor:
        return self.soft_cap(logits, float(self.cap)) if self.cap else logits


class ScalingRMSNorm(RMSNorm):
    scaled_residual_norm = KernelOp(scaled_residual_norm)

    def scaled(self, x: Tensor, residual: Tensor, scale: Tensor) -> Tensor:
        """(residual + norm(x)) * scale"""
        return self.scaled_residual_norm(x, self.weight, self.eps, residual, scale)


class QKVNorm(nn.Module):
    """An RMSNorm on each head of q and k, and of v if it is given. They are [tokens, heads * size]."""

    qkv_norm = KernelOp(qkv_norm)

    def __init__(self, head_dim: int, eps: float) -> None:
        super().__init__()
        self.head_dim, self.eps = head_dim, float(eps)

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor | None = None, weights: tuple[Tensor | None, Tensor | None] = (None, None)
    ) -> tuple[Tensor, ...]:
        """`weights` are those of q and k. Returns [tokens, heads, size] for each input."""
        parts = [x.unflatten(1, (-1, self.head_dim)) for x in (q, k, v) if x is not None]
        normed = self.qkv_norm(parts[0], parts[1], None if v is None else parts[2], *weights, self.eps)
        return normed.split_with_sizes([x.shape[1] for x in parts], 1)
