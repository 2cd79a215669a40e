"""The cases of Gated DeltaNet, with a decay for each head or for each channel."""

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.attention.specs.gated_delta import GatedDeltaInputs, GatedDeltaSpec, KDASpec
from modeling.testing.cases import Cases, Draw
from modeling.testing.definition import convolution
from modeling.testing.kinds import TINY

_QWEN = {"model_type": "qwen3_5_text", "head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LAYERS = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}


class GatedDeltaCases(Cases[GatedDeltaSpec]):
    features = {
        "recurrent": GatedDeltaSpec(2, 4, 32, 32, conv_kernel=4),
        "recurrent, other sizes": GatedDeltaSpec(2, 2, 64, 128, conv_kernel=2),
    }
    models = {"Qwen3.5": TINY | _QWEN | _LAYERS}

    def decays(self, spec: GatedDeltaSpec) -> int:
        return spec.value_heads

    def inputs(self, spec: GatedDeltaSpec, draw: Draw) -> GatedDeltaInputs:
        heads, decays = spec.value_heads, self.decays(spec)
        mixed, filters = draw.tokens(spec.channels), draw.weight(spec.channels, spec.conv_kernel)
        width = spec.key_heads * spec.key_dim
        for x in (mixed, filters.T):  # A first token's output is q.k times v. Near 0, rounding q and k would swamp it.
            x[:, :width] = 0.6 * x[:, :width] + 0.8 * x[:, width : 2 * width]
        a_bias, log_rate = (draw.weight(count, dtype=torch.float32) for count in (decays, heads))
        # Heads that remember for long, so that a lost state shows.
        return GatedDeltaInputs(mixed, filters, draw.tokens(heads), draw.tokens(decays, scale=3), a_bias, log_rate - 4)

    def define(self, spec: GatedDeltaSpec, inputs: GatedDeltaInputs, at: Tensor) -> Tensor:
        width, repeats = spec.key_heads * spec.key_dim, spec.value_heads // spec.key_heads
        q, k, v = F.silu(convolution(inputs.mixed, inputs.filters)).tensor_split([width, 2 * width], 1)
        q, k = (x.unflatten(1, (-1, spec.key_dim)).repeat_interleave(repeats, 1) for x in (q, k))
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        decay = F.softplus(inputs.a + inputs.a_bias).unflatten(1, (spec.value_heads, -1))
        decay = (-inputs.log_rate.exp()[:, None] * decay).exp()
        memory, outputs = q.new_zeros(spec.value_heads, spec.key_dim, spec.value_dim), []
        steps = (q[:, :, None], k[:, :, None], v.unflatten(1, (-1, 1, spec.value_dim)))
        for query, key, value, beta, kept in zip(*steps, inputs.b.sigmoid(), decay, strict=True):
            memory = memory * kept[..., None]
            memory = memory + key.mT * (beta[:, None, None] * (value - key @ memory))
            outputs.append((query @ memory)[:, 0] * spec.key_dim**-0.5)
        return torch.stack(outputs)[at]

    def slack(self, spec: GatedDeltaSpec) -> float:
        return 3.0  # An output is a small difference of large terms.


class KDACases(GatedDeltaCases):
    features = {"decay per channel": KDASpec(2, 2, 32, 16, conv_kernel=4)}
    models = {}
    long_context = 300

    def decays(self, spec: GatedDeltaSpec) -> int:
        return spec.value_heads * spec.key_dim
