"""The cases of Gated DeltaNet."""

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.attention.recurrent import RecurrentInputs, RecurrentSpec
from modeling.testing.cases import Cases, Draw
from modeling.testing.kinds import TINY

_QWEN = {"model_type": "qwen3_5_text", "head_dim": 64, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
_QWEN |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
_LAYERS = {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}


class RecurrentCases(Cases[RecurrentSpec]):
    features = {
        "recurrent": RecurrentSpec(2, 4, 32, 32, conv_kernel=4),
        "recurrent, other sizes": RecurrentSpec(2, 2, 64, 128, conv_kernel=2),
    }
    models = {"Qwen3.5": TINY | _QWEN | _LAYERS}

    def inputs(self, spec: RecurrentSpec, draw: Draw) -> RecurrentInputs:
        heads = spec.value_heads
        mixed, filters = draw.tokens(spec.channels), draw.weight(spec.channels, spec.conv_kernel)
        a_bias, log_rate = (draw.weight(heads, dtype=torch.float32) for _ in range(2))
        # Heads that remember for long, so that a lost state shows.
        return RecurrentInputs(mixed, filters, draw.tokens(heads), draw.tokens(heads, scale=3), a_bias, log_rate - 4)

    def define(self, spec: RecurrentSpec, inputs: RecurrentInputs, at: Tensor) -> Tensor:
        seen = F.pad(inputs.mixed, (0, 0, spec.conv_kernel - 1, 0)).unfold(0, spec.conv_kernel, 1)
        width, repeats = spec.key_heads * spec.key_dim, spec.value_heads // spec.key_heads
        q, k, v = F.silu((seen * inputs.filters).sum(-1)).tensor_split([width, 2 * width], 1)
        q, k = (x.unflatten(1, (-1, spec.key_dim)).repeat_interleave(repeats, 1) for x in (q, k))
        q, k = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
        decay = (-inputs.log_rate.exp() * F.softplus(inputs.a + inputs.a_bias)).exp()
        memory, outputs = q.new_zeros(spec.value_heads, spec.key_dim, spec.value_dim), []
        steps = (q[:, :, None], k[:, :, None], v.unflatten(1, (-1, 1, spec.value_dim)))
        for query, key, value, beta, kept in zip(*steps, inputs.b.sigmoid(), decay, strict=True):
            memory = memory * kept[:, None, None]
            memory = memory + key.mT * (beta[:, None, None] * (value - key @ memory))
            outputs.append((query @ memory)[:, 0] * spec.key_dim**-0.5)
        return torch.stack(outputs)[at]

    def slack(self, spec: RecurrentSpec) -> float:
        return 3.0  # An output is a small difference of large terms.
