"""The cases of recurrent layers: Gated DeltaNet, KDA, Mamba-2 and the short convolution."""

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.attention.specs.conv import ConvInputs, ConvSpec
from modeling.attention.specs.gated_delta import GatedDeltaInputs, GatedDeltaSpec, KDASpec
from modeling.attention.specs.mamba2 import Mamba2Inputs, Mamba2Spec
from modeling.testing.cases import Cases, Draw
from modeling.testing.definition import convolution
from modeling.testing.kinds import TINY

_QWEN = {"model_type": "qwen3_5_text", "head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LAYERS = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
_MAMBA_NO_BIAS = Mamba2Spec(3, 32, 1, 16, conv_kernel=2)
_STRONG_DECAY = KDASpec(1, 2, 32, 32, conv_kernel=2)
_CONV_NO_BIAS = ConvSpec(40, conv_kernel=4)


class GatedDeltaCases(Cases[GatedDeltaSpec]):
    features = {
        "recurrent": GatedDeltaSpec(2, 4, 32, 32, conv_kernel=4),
        "recurrent, other sizes": GatedDeltaSpec(2, 2, 64, 128, conv_kernel=2),
        "recurrent, beta up to 2": GatedDeltaSpec(1, 1, 48, 192, conv_kernel=4, max_beta=2.0),
    }
    models = {"Qwen3.5": TINY | _QWEN | _LAYERS}

    def decays(self, spec: GatedDeltaSpec) -> int:
        return spec.value_heads

    def inputs(self, spec: GatedDeltaSpec, draw: Draw) -> GatedDeltaInputs:
        heads, decays = spec.value_heads, self.decays(spec)
        conv_input, conv_weight = draw.tokens(spec.channels), draw.weight(spec.channels, spec.conv_kernel)
        width = spec.key_heads * spec.key_dim
        for x in (
            conv_input,
            conv_weight.T,
        ):  # A first token's output is q.k times v. Near 0, rounding q and k would swamp it.
            x[:, :width] = 0.6 * x[:, :width] + 0.8 * x[:, width : 2 * width]
        dt_bias, A_log = (draw.weight(count, dtype=torch.float32) for count in (decays, heads))
        b, a = draw.tokens(heads), draw.tokens(decays, scale=30 if spec == _STRONG_DECAY else 3)
        # Heads that remember for long, so that a lost state shows.
        if spec == _STRONG_DECAY:  # Most tokens leave a channel as it is, and some wipe it out.
            dt_bias, A_log = dt_bias - 40, A_log + 6
        elif spec.min_log_decay:
            dt_bias, A_log = dt_bias - 6, A_log / 4 + 4
        return GatedDeltaInputs(conv_input, conv_weight, b, a, dt_bias, A_log - 4)

    def define(self, spec: GatedDeltaSpec, inputs: GatedDeltaInputs, positions: Tensor) -> Tensor:
        width, repeats = spec.key_heads * spec.key_dim, spec.value_heads // spec.key_heads
        q, k, v = F.silu(convolution(inputs.conv_input, inputs.conv_weight)).tensor_split([width, 2 * width], 1)
        q, k = (x.unflatten(1, (-1, spec.key_dim)).repeat_interleave(repeats, 1) for x in (q, k))
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        a, rates = (inputs.a + inputs.dt_bias).unflatten(1, (spec.value_heads, -1)), inputs.A_log.exp()[:, None]
        decay = (spec.min_log_decay / (1 + (-rates * a).exp()) if spec.min_log_decay else -rates * F.softplus(a)).exp()
        state, outputs = q.new_zeros(spec.value_heads, spec.key_dim, spec.value_dim), []
        steps = (q[:, :, None], k[:, :, None], v.unflatten(1, (-1, 1, spec.value_dim)))
        for query, key, value, beta, kept in zip(*steps, spec.max_beta * inputs.b.sigmoid(), decay, strict=True):
            state = state * kept[..., None]
            state = state + key.mT * (beta[:, None, None] * (value - key @ state))
            outputs.append((query @ state)[:, 0] * spec.key_dim**-0.5)
        return torch.stack(outputs)[positions]

    def tolerance_factor(self, spec: GatedDeltaSpec) -> float:
        return 3.0  # An output is a small difference of large terms.


class KDACases(GatedDeltaCases):
    features = {
        "decay per channel": KDASpec(2, 2, 32, 16, conv_kernel=4),
        "decay per channel, bounded": KDASpec(1, 1, 48, 16, conv_kernel=4, min_log_decay=-5.0),
        "decay per channel, strong": _STRONG_DECAY,
    }
    models = {}
    long_context = 300

    def decays(self, spec: GatedDeltaSpec) -> int:
        return spec.value_heads * spec.key_dim


class Mamba2Cases(Cases[Mamba2Spec]):
    features = {
        "Mamba-2": Mamba2Spec(4, 16, 2, 16, conv_kernel=4, dt_limit=(0.1, 2.0)),
        "Mamba-2, no bias": _MAMBA_NO_BIAS,
    }

    def inputs(self, spec: Mamba2Spec, draw: Draw) -> Mamba2Inputs:
        channels = sum(spec.widths)
        conv_input, conv_weight = draw.tokens(channels), draw.weight(channels, spec.conv_kernel)
        bias = None if spec == _MAMBA_NO_BIAS else draw.weight(channels)
        dt_bias, A_log, skip = (draw.weight(spec.heads, dtype=torch.float32) for _ in range(3))
        # Heads that remember for long, so that a lost state shows.
        return Mamba2Inputs(conv_input, conv_weight, bias, draw.tokens(spec.heads), dt_bias, A_log - 4, skip)

    def define(self, spec: Mamba2Spec, inputs: Mamba2Inputs, positions: Tensor) -> Tensor:
        x, b, c = F.silu(convolution(inputs.conv_input, inputs.conv_weight, inputs.bias)).split(spec.widths, 1)
        x = x.unflatten(1, (spec.heads, -1, 1))
        steps = F.softplus(inputs.dt + inputs.dt_bias).clamp(*spec.dt_limit)
        b, c = (part.unflatten(1, (spec.groups, 1, -1)) for part in (b, c))
        b, c = (part.repeat_interleave(spec.heads // spec.groups, 1) for part in (b, c))
        state, rates, outputs = x.new_zeros(()), inputs.A_log.exp()[:, None, None], []
        for value, key, query, step in zip(x, b, c, steps[..., None, None], strict=True):
            state = state * (-rates * step).exp() + step * value * key
            outputs.append((state * query).sum(-1) + inputs.skip[:, None] * value[..., 0])
        return torch.stack(outputs)[positions]

    def tolerance_factor(self, spec: Mamba2Spec) -> float:
        return 3.0  # Where dt * B.C nearly cancels `skip`, rounding the convolution's output alone costs that much.


class ConvCases(Cases[ConvSpec]):
    features = {"short convolution": ConvSpec(96, conv_kernel=3), "short convolution, no bias": _CONV_NO_BIAS}

    def inputs(self, spec: ConvSpec, draw: Draw) -> ConvInputs:
        x, input_gate, output_gate = (draw.tokens(spec.channels) for _ in range(3))
        conv_weight, bias = draw.weight(spec.channels, spec.conv_kernel), draw.weight(spec.channels)
        return ConvInputs(x, input_gate, output_gate, conv_weight, None if spec == _CONV_NO_BIAS else bias)

    def define(self, spec: ConvSpec, inputs: ConvInputs, positions: Tensor) -> Tensor:
        return (inputs.output_gate * convolution(inputs.input_gate * inputs.x, inputs.conv_weight, inputs.bias))[
            positions
        ]
