"""OLMo Hybrid: pre-norm blocks of Gated DeltaNet, between OLMo 2's post-norm blocks of attention."""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from torch import Tensor, nn

from modeling.attention.specs.gated_delta import GatedDeltaSpec
from modeling.errors import unknown
from modeling.layers import renames
from modeling.layers.attention import FullWidthNormedAttention
from modeling.layers.blocks import PostNormBlock
from modeling.layers.gated_delta_net import GatedDeltaNet
from modeling.layers.weights import Piece, Rule, stacked_pieces
from modeling.models import llama

OUTPUT_NORM_EPS = 1e-5


def delta_spec(config: Any) -> GatedDeltaSpec:
    heads = (config.linear_num_key_heads, config.linear_num_value_heads)
    sizes = (config.linear_key_head_dim, config.linear_value_head_dim)
    return GatedDeltaSpec(*heads, *sizes, config.linear_conv_kernel_dim, 2.0 if config.linear_allow_neg_eigval else 1.0)


def conv_parts(spec: GatedDeltaSpec) -> dict[str, range]:
    """Checkpoints hold the convolution in three tensors: q, k and v as published, or thirds as transformers saves."""
    keys, third = spec.key_heads * spec.key_dim, math.ceil(spec.channels / 3)
    cuts = sorted({0, keys, 2 * keys, third, 2 * third, spec.channels})
    return {f"conv_weight.{start}": range(start, stop) for start, stop in pairwise(cuts)}


class CutConvolution(Rule):
    """Cuts one of the three tensors, of either form, into `conv_parts`."""

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        spec, (path, stored, _) = delta_spec(config), name.rsplit(".", 2)
        start = {"q": 0, "k": len(tensor), "v": spec.channels - len(tensor)}[stored[0]]
        parts = {part: rows for part, rows in conv_parts(spec).items() if 0 <= rows.start - start < len(tensor)}
        cut = tensor.split([len(rows) for rows in parts.values()])
        return {f"{path}.{part}": rows for part, rows in zip(parts, cut, strict=True)}


class LinearAttention(GatedDeltaNet):
    def __init__(self, hidden: int, spec: GatedDeltaSpec) -> None:
        keys, values = spec.key_heads * spec.key_dim, spec.value_heads * spec.value_dim
        widths = {"q": keys, "k": keys, "v": values, "g": values, "b": spec.value_heads, "a": spec.value_heads}
        super().__init__(hidden, spec, {f"{name}_proj": width for name, width in widths.items()}, OUTPUT_NORM_EPS)
        self.conv_rows = {part: len(rows) for part, rows in conv_parts(spec).items()}

    def pieces(self, path: str) -> Iterator[Piece]:
        return stacked_pieces(path, "conv_weight", self.conv_rows)


class Model(llama.Model):
    weight_rules = (
        *renames({"model": "", "attention_layer_norm": "input_layernorm"}),
        *renames({"feedforward_layer_norm": "post_attention_layernorm", "conv1d.weight": "conv_weight"}),
        *renames({"linear_attn.o_proj": "self_attn.out_proj", "o_norm": "norm", "linear_attn": "self_attn"}),
        CutConvolution(r"\.[qkv]_conv1d\.weight$"),
    )
    implemented = {"hidden_act": ("silu", "swish"), "linear_use_gate": (True,)}

    def block(self, config: Any, index: int) -> nn.Module:
        block = PostNormBlock if config.layer_types[index] == "full_attention" else llama.Block
        return block(self.attention(config, index), self.feed_forward(config, index), lambda: self.new_norm(config))

    def attention(self, config: Any, index: int) -> nn.Module:
        if (kind := config.layer_types[index]) == "linear_attention":
            return LinearAttention(config.hidden_size, delta_spec(config))
        if kind != "full_attention":
            raise unknown("layer type", kind, ("full_attention", "linear_attention"))
        has_rope = (config.rope_parameters or {}).get("rope_theta") is not None
        spec = llama.attention_spec(config) if has_rope else llama.attention_spec(config, rotary=None)
        return FullWidthNormedAttention(config.hidden_size, spec, config.rms_norm_eps, config.attention_bias)
