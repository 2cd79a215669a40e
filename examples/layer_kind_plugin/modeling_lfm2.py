"""LFM2: Qwen3-like attention in some layers, and in the others a new kind of layer, a gated short convolution."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from modeling.attention import Backend, ForwardBatch, LayerKind, LayerState, PerRequest, Spec, StatefulLayer, StatePart
from modeling.layers import GatedMLP, Linear, Norm, NormedAttention, RMSNorm, parameter, renames
from modeling.models import llama
from modeling.parallel import Block
from modeling.testing import Cases, Draw


@dataclass(frozen=True)
class ConvSpec(Spec):
    """A causal convolution of each channel over `length` tokens."""

    kind: ClassVar[str] = "short_conv"

    channels: int
    length: int

    def state(self) -> tuple[StatePart, ...]:
        return (StatePart("history", (self.length - 1, self.channels), PerRequest()),)

    def describe(self) -> str:
        return f"convolution of {self.channels} channels over {self.length} tokens"


class TorchConv(Backend[ConvSpec]):
    def unsupported(self, spec: ConvSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return []

    def plan(self, spec: ConvSpec, batch: ForwardBatch, into: Any = None) -> ForwardBatch:
        return batch

    def run(self, spec: ConvSpec, inputs: tuple[Tensor, Tensor], state: LayerState, plan: ForwardBatch) -> Tensor:
        (x, filters), history, outputs = inputs, state["history"], []
        for new, row, total in zip(x.split(plan.q_lens_host.tolist()), plan.rows_host, plan.kv_lens_host, strict=True):
            seen = torch.cat([history[row] if total > len(new) else torch.zeros_like(history[row]), new])
            history[row] = seen[len(new) :]
            outputs.append((seen.unfold(0, spec.length, 1) * filters).sum(-1))
        return torch.cat(outputs)


def shard_conv(block: Block) -> str:
    layer = block.stateful[0]
    whole = layer.spec
    channels = block.shard_linears()
    block.shard(block.module, "filters", 0, channels)
    layer.spec = replace(whole, channels=len(channels))
    return f"{len(channels)} of {whole.channels} channels"


class ConvCases(Cases[ConvSpec]):
    features = {"short convolution": ConvSpec(48, 3)}
    models = {
        "LFM2": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "num_hidden_layers": 2}
        | {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "block_auto_adjust_ff_dim": False}
        | {"num_attention_heads": 4, "num_key_value_heads": 2}
    }

    def inputs(self, spec: ConvSpec, draw: Draw) -> tuple[Tensor, Tensor]:
        return draw.tokens(spec.channels), draw.weight(spec.channels, spec.length)

    def define(self, spec: ConvSpec, inputs: tuple[Tensor, Tensor], at: Tensor) -> Tensor:
        x, filters = inputs
        return torch.conv1d(x.T, filters[:, None], padding=spec.length - 1, groups=spec.channels).T[at]


class Conv(LayerKind):
    spec = ConvSpec
    backends = {"torch": TorchConv}
    sharding = shard_conv
    cases = ConvCases


class ShortConv(nn.Module):
    def __init__(self, hidden: int, length: int) -> None:
        super().__init__()
        self.in_proj = Linear(hidden, dict.fromkeys(("b", "c", "x"), hidden), "column")
        self.filters = parameter(hidden, 1, length)
        self.conv = StatefulLayer(ConvSpec(hidden, length))
        self.o_proj = Linear(hidden, hidden, "row")

    def forward(self, x: Tensor, batch: ForwardBatch, norm: Norm, residual: Tensor) -> Tensor:
        b, c, x = self.in_proj.split(self.in_proj(x, norm))
        return self.o_proj(c * self.conv.run((b * x, self.filters[:, 0]), batch), residual=residual)


class Model(llama.Model):
    weight_rules = (
        *renames({"model": "", "embedding_norm": "norm", "conv.weight": "filters", "conv": "self_attn"}),
        *renames({"operator_norm": "input_layernorm", "ffn_norm": "post_attention_layernorm"}),
        *renames({"out_proj": "o_proj", "q_layernorm": "q_norm", "k_layernorm": "k_norm"}),
        *renames({"feed_forward": "mlp", "w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}),
    )
    implemented = {"conv_bias": (False,), "block_auto_adjust_ff_dim": (False,)}

    def attention(self, config: Any, index: int) -> nn.Module:
        if config.layer_types[index] == "conv":
            return ShortConv(config.hidden_size, config.conv_L_cache)
        spec = llama.attention_spec(config)
        q_norm, k_norm = (RMSNorm(spec.head_dim, config.norm_eps) for _ in "qk")
        return NormedAttention(config.hidden_size, spec, q_norm, k_norm)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        return GatedMLP(config.hidden_size, config.intermediate_size)

    def new_norm(self, config: Any) -> nn.Module:
        return RMSNorm(config.hidden_size, config.norm_eps)
