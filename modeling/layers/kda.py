"""Kimi Delta Attention (KDA): Gated DeltaNet with a decay for each channel, and low-rank gates."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from modeling.attention import ForwardBatch, StatefulLayer
from modeling.attention.specs.gated_delta import GatedDeltaInputs, KDASpec
from modeling.kernels.reference.gate import sigmoid_gate
from modeling.layers.dispatch import KernelOp
from modeling.layers.linear import Linear, Size, Whole
from modeling.layers.norm import Norm, RMSNorm
from modeling.layers.weights import Piece, parameter, stacked_pieces


class KimiDeltaAttention(nn.Module):
    """o_proj(o_norm(delta rule(q, k, v, b, f)) * sigmoid(g)). The gates f and g each come from a latent."""

    sigmoid_gate = KernelOp(sigmoid_gate)

    def __init__(
        self, hidden: int, heads: int, size: int, conv_kernel: int, eps: float, min_log_decay: float | None = None
    ) -> None:
        super().__init__()
        spec = KDASpec(heads, heads, size, size, conv_kernel, min_log_decay=min_log_decay)
        segments: dict[str, Size] = dict.fromkeys(("q_proj", "k_proj", "v_proj"), (heads, size))
        segments |= {"f_a_proj": Whole(size), "g_a_proj": Whole(size), "b_proj": (heads, 1)}
        self.in_proj = Linear(hidden, segments, "column")
        self.f_b_proj, self.g_b_proj = (Linear(size, (heads, size), "column") for _ in "fg")
        self.conv_weight = parameter(spec.channels, 1, conv_kernel)
        self.width = heads * size
        self.dt_bias = parameter(heads * size, dtype=torch.float32)
        self.A_log = parameter(1, 1, heads, 1, dtype=torch.float32)
        self.recurrence = StatefulLayer(spec)
        self.o_norm = RMSNorm(size, eps)
        self.o_proj = Linear((heads, size), hidden, "row")

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        conv_input, f, g, b = self.in_proj(x, norm).split_with_sizes(
            [len(self.conv_weight), *self.in_proj.widths[3:]], -1
        )
        inputs = GatedDeltaInputs(
            conv_input, self.conv_weight[:, 0], b, self.f_b_proj(f), self.dt_bias, self.A_log.flatten()
        )
        y = self.o_norm(self.recurrence.run(inputs, batch))
        return self.o_proj(self.sigmoid_gate(y, self.g_b_proj(g).view(y.shape)).flatten(1), residual=residual)

    def pieces(self, path: str) -> Iterator[Piece]:
        return stacked_pieces(path, "conv_weight", {f"{name}_conv1d.weight": self.width for name in "qkv"})
