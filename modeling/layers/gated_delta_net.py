"""Gated DeltaNet, the linear attention layer of Qwen3-Next and Qwen3.5."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from modeling.attention import ForwardBatch, StatefulLayer
from modeling.attention.specs.gated_delta import GatedDeltaInputs, GatedDeltaSpec
from modeling.kernels.reference.gate import gated_norm
from modeling.layers.dispatch import KernelOp
from modeling.layers.linear import Linear, Size
from modeling.layers.norm import Norm, RMSNorm
from modeling.layers.weights import parameter


class GatedDeltaNet(nn.Module):
    """out_proj(norm(delta rule(q, k, v, b, a)) * silu(z)). `segments` name the projection to [q k v z b a].

    Without `silu_gate`, z goes through a sigmoid.
    """

    gated_norm = KernelOp(gated_norm)

    def __init__(
        self, hidden: int, spec: GatedDeltaSpec, segments: Mapping[str, Size], eps: float, silu_gate: bool = True
    ) -> None:
        super().__init__()
        self.silu_gate = silu_gate
        heads = spec.value_heads
        self.widths = [spec.channels, heads * spec.value_dim, heads, heads]
        self.in_proj = Linear(hidden, segments, "column")
        self.conv_weight = parameter(spec.channels, 1, spec.conv_kernel)
        self.dt_bias = parameter(heads, dtype=torch.float32)
        self.A_log = parameter(heads, dtype=torch.float32)
        self.recurrence = StatefulLayer(spec)
        self.norm = RMSNorm(spec.value_dim, eps)
        self.out_proj = Linear((heads, spec.value_dim), hidden, "row")

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        conv_input, z, b, a = self.in_proj(x, norm).split_with_sizes(self.widths, -1)
        y = self.recurrence.run(
            GatedDeltaInputs(conv_input, self.conv_weight[:, 0], b, a, self.dt_bias, self.A_log), batch
        )
        y = self.gated_norm(y, z.view(y.shape), self.norm.weight, self.norm.eps, self.silu_gate)
        return self.out_proj(y.flatten(1), residual=residual)
