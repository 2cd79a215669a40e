"""Small fused operations with no weights of their own."""

from torch import Tensor, nn

from modeling.kernels.reference.gate import product
from modeling.kernels.reference.qkv_norm import qkv_norm
from modeling.layers.twins import Twinned


class Product(nn.Module):
    """x [tokens, size] times a factor that broadcasts to it."""

    product = Twinned(product)

    def forward(self, x: Tensor, factor: Tensor) -> Tensor:
        return self.product(x, factor)


class QKVNorm(nn.Module):
    """An RMSNorm on each head of q and k, and of v if it is given. They are [tokens, heads * size]."""

    qkv_norm = Twinned(qkv_norm)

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
