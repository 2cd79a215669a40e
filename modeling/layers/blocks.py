"""Decoder layers that join their sublayers to the residual stream in other ways than Llama's."""

from collections.abc import Callable

from torch import Tensor, nn

from modeling import checks
from modeling.attention import ForwardBatch
from modeling.kernels.reference.residual import donate


class ParallelBlock(nn.Module):
    """One norm feeds attention and the MLP side by side."""

    def __init__(self, self_attn: nn.Module, mlp: nn.Module, norm: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn, self.mlp = norm(), self_attn, mlp

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        normed = self.input_layernorm(x)
        x = self.self_attn(normed, batch, residual=donate(x))
        return self.mlp(normed, residual=donate(x))


class PostNormBlock(nn.Module):
    """Each sublayer reads the residual stream as it is, and its output is normed."""

    def __init__(self, self_attn: nn.Module, mlp: nn.Module, norm: Callable[[], nn.Module]) -> None:
        super().__init__()
        self.self_attn, self.post_attention_layernorm = self_attn, norm()
        self.mlp, self.post_feedforward_layernorm = mlp, norm()

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.post_attention_layernorm(self.self_attn(x, batch), residual=x)
        return self.post_feedforward_layernorm(self.mlp(x), residual=x)


class ScaledBlock(nn.Module):
    """Pre-norm, with each sublayer's output multiplied by `scale`."""

    def __init__(self, self_attn: nn.Module, mlp: nn.Module, norm: Callable[[], nn.Module], scale: float) -> None:
        super().__init__()
        self.input_layernorm, self.self_attn = norm(), self_attn
        self.post_attention_layernorm, self.mlp = norm(), mlp
        self.scale = checks.positive("The residual multiplier", scale)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        x = x.add(self.self_attn(x, batch, norm=self.input_layernorm), alpha=self.scale)
        return x.add(self.mlp(x, norm=self.post_attention_layernorm), alpha=self.scale)
