"""The Mamba-2 mixer: the projections and the gated norm around its SSM."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from modeling.attention import ForwardBatch, StatefulLayer
from modeling.attention.specs.mamba2 import Mamba2Inputs, Mamba2Spec
from modeling.kernels.reference.mamba2 import gate_and_norm
from modeling.layers.dispatch import KernelOp
from modeling.layers.linear import Linear
from modeling.layers.norm import Norm, RMSNorm
from modeling.layers.weights import parameter, renames

MAMBA2_RULES = renames({"conv1d.weight": "conv_weight", "conv1d.bias": "conv_bias"})


def dt_limit(config: Any) -> tuple[float, ...]:
    return tuple(config.time_step_limit or (0.0, math.inf))


def mamba2_spec(config: Any) -> Mamba2Spec:
    """The spec from Bamba's config keys, which Granite 4 and Falcon-H1 have too."""
    sizes = (config.mamba_n_heads, config.mamba_d_head, config.mamba_n_groups, config.mamba_d_state)
    return Mamba2Spec(*sizes, config.mamba_d_conv, dt_limit(config))


class GatedNorm(NamedTuple):
    """An RMSNorm on each of `groups` runs of channels: of y * silu(z) if `gate_first`, and otherwise of y."""

    eps: float
    groups: int
    gate_first: bool = True


class Mamba2Mixer(nn.Module):
    """out_proj(norm(SSM(x, B, C, dt) * silu(z))). The projection's outputs are [z x B C dt]."""

    gate_and_norm = KernelOp(gate_and_norm)

    def __init__(
        self,
        hidden: int,
        spec: Mamba2Spec,
        norm: GatedNorm | None,
        conv_bias: bool = True,
        bias: bool = False,
        output_bias: bool | None = None,
    ) -> None:
        super().__init__()
        inner, channels = spec.widths[0], sum(spec.widths)
        self.in_proj = Linear(hidden, inner + channels + spec.heads, "column", bias)
        self.conv_weight = parameter(channels, 1, spec.conv_kernel)
        self.conv_bias = parameter(channels) if conv_bias else None
        self.dt_bias, self.A_log, self.D = (parameter(spec.heads, dtype=torch.float32) for _ in range(3))
        self.ssm = StatefulLayer(spec)
        self.norm = RMSNorm(inner, norm.eps) if norm else None
        self.norm_size, self.gate_first = (inner // norm.groups, norm.gate_first) if norm else (spec.head_dim, True)
        self.out_proj = Linear(inner, hidden, "row", bias if output_bias is None else output_bias)

    def project(self, x: Tensor, norm: Norm | None) -> Tensor:
        return self.in_proj(x, norm)

    def forward(
        self, x: Tensor, batch: ForwardBatch, norm: Norm | None = None, residual: Tensor | None = None
    ) -> Tensor:
        spec = self.ssm.spec
        z, conv_input, dt = self.project(x, norm).split_with_sizes(
            [spec.widths[0], len(self.conv_weight), spec.heads], -1
        )
        inputs = Mamba2Inputs(conv_input, self.conv_weight[:, 0], self.conv_bias, dt, self.dt_bias, self.A_log, self.D)
        weight, eps = (self.norm.weight, self.norm.eps) if self.norm else (None, 0.0)
        y = self.gate_and_norm(self.ssm.run(inputs, batch).flatten(1), z, weight, self.norm_size, eps, self.gate_first)
        return self.out_proj(y, residual=residual)


def bamba_mixer(config: Any) -> Mamba2Mixer:
    """The mixer of Bamba and Granite 4."""
    norm = GatedNorm(config.rms_norm_eps, config.mamba_n_groups)
    return Mamba2Mixer(config.hidden_size, mamba2_spec(config), norm, config.mamba_conv_bias, config.mamba_proj_bias)
