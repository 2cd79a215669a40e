"""Qwen4: Qwen3.5's layers on gated residual streams, with an indexer for attention, and hashed n-gram embeddings."""

from typing import Any

from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.attention.specs.indexed import IndexerSpec
from modeling.attention.specs.qsa import QSASpec
from modeling.layers import qwen_hybrid
from modeling.layers.gated_residual import GatedMean, GatedResidual, Streams
from modeling.layers.ngram import PLE
from modeling.layers.qsa import QSA
from modeling.layers.rotary import context_length
from modeling.layers.towers import Grids
from modeling.layers.weights import renames
from modeling.models import llama


def stream_sizes(config: Any) -> tuple[int, int, int, float]:
    return config.hc_count, config.hidden_size, config.hc_lowrank, config.rms_norm_eps


class Block(nn.Module):
    def __init__(self, config: Any, self_attn: nn.Module, mlp: nn.Module, ple: PLE | None = None) -> None:
        super().__init__()
        self.ple, self.self_attn, self.mlp = ple, self_attn, mlp
        self.attn_hyper_connection, self.mlp_hyper_connection = (GatedResidual(*stream_sizes(config)) for _ in range(2))

    def forward(self, streams: Tensor | Streams, input_ids: Tensor, batch: ForwardBatch) -> Tensor | Streams:
        if self.ple:
            streams = streams.clone()  # A plain tensor, with the last block's output added.
            streams = streams + self.ple(streams, input_ids, batch)
        streams = self.attn_hyper_connection(streams, lambda x: self.self_attn(x, batch))
        return self.mlp_hyper_connection(streams, self.mlp)


class Model(llama.Model):
    """The last norm is `hyper_connection_mixer`, which also merges the streams."""

    weight_rules = (*qwen_hybrid.WEIGHT_RULES, *renames({"hyper_connection_mixer": "norm"}))
    vision_class = Grids
    implemented = qwen_hybrid.IMPLEMENTED | {"output_gate_type": ("silu", "sigmoid"), "indexer_kv_heads": (1,)}

    def forward(self, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        streams = self.embed_inputs(input_ids, batch)[:, None].repeat(1, self.config.hc_count, 1)
        for layer in self.layers:
            streams = layer(streams, input_ids, batch)
        return self.norm(streams)

    def block(self, config: Any, index: int) -> nn.Module:
        ple_layers = [number - 1 for number in getattr(config, "ple_layer_ids", None) or []]
        ple = PLE(config, ple_layers.index(index)) if index in ple_layers else None
        return Block(config, self.attention(config, index), self.feed_forward(config, index), ple)

    def attention(self, config: Any, index: int) -> nn.Module:
        if config.layer_types[index] == "linear_attention":
            return qwen_hybrid.gated_delta_net(config, silu_gate=config.output_gate_type != "sigmoid")
        return self.full_attention(config)

    def full_attention(self, config: Any) -> nn.Module:
        dense, ratio = qwen_hybrid.attention_spec(config), config.indexer_compress_ratio
        if ratio is None:
            return qwen_hybrid.gated_attention(config, dense)
        assert dense.rotary
        sizes = config.indexer_n_heads, config.indexer_head_dim, config.indexer_budget // ratio
        spec = QSASpec(dense, IndexerSpec(*sizes, dense.rotary, context_length(config)), ratio)
        return QSA(config.hidden_size, spec, config.rms_norm_eps, config.attention_bias)

    def final_norm(self, config: Any) -> nn.Module:
        return GatedMean(*stream_sizes(config))


class MoEModel(Model):
    def feed_forward(self, config: Any, index: int) -> nn.Module:
        return qwen_hybrid.mixture(config, config.norm_topk_prob)
