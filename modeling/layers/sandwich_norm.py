"""Sandwich normalisation: a decoder layer with a norm on both sides of each sublayer."""

from collections.abc import Callable

from torch import Tensor, nn

from modeling.attention import ForwardBatch


class SandwichBlock(nn.Module):
    def __init__(
        self,
        self_attn: nn.Module,
        mlp: nn.Module,
        norm: Callable[[], nn.Module],
        post_norm: Callable[[], nn.Module] | None = None,
    ) -> None:
        super().__init__()
        post_norm = post_norm or norm
        self.input_layernorm, self.self_attn, self.post_attention_layernorm = norm(), self_attn, post_norm()
        self.pre_feedforward_layernorm, self.mlp, self.post_feedforward_layernorm = norm(), mlp, post_norm()

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        x = self.post_attention_layernorm(self.self_attn(x, batch, norm=self.input_layernorm), residual=x)
        return self.post_feedforward_layernorm(self.mlp(x, norm=self.pre_feedforward_layernorm), residual=x)
