"""GLM-5.3: Kimi Delta Attention in most layers, sparse MLA without RoPE in the rest, hyper-connections, and MoE."""

from typing import Any

import torch
from torch import Tensor, nn

from modeling.attention import ForwardBatch, RotarySpec
from modeling.attention.specs.indexed import IndexerSpec, PooledIndexSpec, Selection
from modeling.attention.specs.latent import LatentSpec
from modeling.errors import ModelingError, unknown
from modeling.layers import Convert, GatedMLP, Rename, RMSNorm, renames
from modeling.layers.deepseek_moe import aux_loss_free_router, deepseek_moe
from modeling.layers.dsa import DSA, ReusingDSA
from modeling.layers.hyper_connections import HyperConnection
from modeling.layers.kda import KimiDeltaAttention
from modeling.layers.towers import PlainGrids
from modeling.layers.weights import DropMTPLayers
from modeling.models import llama

NO_ROPE = RotarySpec(())


def sparse_spec(config: Any) -> PooledIndexSpec:
    sizes = config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim
    latent = LatentSpec(config.num_attention_heads, *sizes, NO_ROPE, config.qk_nope_head_dim**-0.5)
    groups, context = config.index_topk // config.index_kpool, config.max_position_embeddings
    indexer = IndexerSpec(config.index_n_heads, config.index_head_dim, groups, NO_ROPE, context)
    return PooledIndexSpec(latent, indexer, config.index_kpool)


class Block(nn.Module):
    def __init__(self, config: Any, self_attn: nn.Module, mlp: nn.Module) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        connection = config.hc_mult, hidden, eps, config.hc_eps, config.hc_sinkhorn_iters
        self.attn_hc, self.input_layernorm = HyperConnection(*connection), RMSNorm(hidden, eps)
        self.ffn_hc, self.post_attention_layernorm = HyperConnection(*connection), RMSNorm(hidden, eps)
        self.self_attn, self.mlp = self_attn, mlp

    def forward(self, streams: Tensor, batch: ForwardBatch) -> Tensor:
        streams = self.attn_hc(streams, lambda x: self.self_attn(x, batch, self.input_layernorm))
        return self.ffn_hc(streams, lambda x: self.mlp(x, self.post_attention_layernorm))


class Model(llama.Model):
    vision_class = PlainGrids
    weight_rules = (
        PlainGrids.not_text(),
        Rename(r"^(model\.)?(language_model\.)?", ""),
        DropMTPLayers(r"^layers\.(\d+)\."),
        Rename(r"\.hc_(attn|ffn)_", r".\1_hc."),
        *renames({"forget_gate": "", "conv1d.weight": "conv_weight"}),
        *renames({"index_kpool_compress_gate": "gate.weight", "index_kpool_compress_ape": "bias"}),
        Convert(r"\.A_log$", lambda rates, _: rates.view(1, 1, -1, 1)),
    )
    implemented = {
        "hidden_act": ("silu", "swish"),
        "scoring_func": ("sigmoid",),
        "topk_method": ("noaux_tc",),
        "attention_bias": (False,),
        **dict.fromkeys(("mhc", "mla_use_nope", "index_kpool_compress", "index_kpool_always_select_tail"), (True,)),
    }

    def __init__(self, config: Any) -> None:
        layers = zip(config.layer_types, config.indexer_types, strict=True)
        indexers = [indexer for kind, indexer in layers if kind != "linear_attention"]
        if indexers[:1] == ["shared"] or not set(indexers) <= {"full", "shared"}:
            raise ModelingError("indexer_types must be 'full' in the first sparse layer, and that or 'shared' later.")
        self.selection = Selection()
        super().__init__(config)

    def forward(self, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        streams = self.embed_inputs(input_ids, batch)[:, None].repeat(1, self.config.hc_mult, 1)
        for layer in self.layers:
            streams = layer(streams, batch)
        return self.norm(streams.mean(1))

    def block(self, config: Any, index: int) -> nn.Module:
        return Block(config, self.attention(config, index), self.feed_forward(config, index))

    def attention(self, config: Any, index: int) -> nn.Module:
        if (kind := config.layer_types[index]) == "linear_attention":
            sizes = (config.linear_num_heads, config.linear_head_dim, config.linear_conv_kernel_dim)
            return KimiDeltaAttention(config.hidden_size, *sizes, config.rms_norm_eps, config.linear_lower_bound)
        if kind not in ("indexed_attention", "deepseek_sparse_attention"):
            raise unknown("layer type", kind, ("indexed_attention", "linear_attention"))
        attention = DSA if config.indexer_types[index] == "full" else ReusingDSA
        return attention(config, sparse_spec(config), self.selection, config.rms_norm_eps)

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        if config.mlp_layer_types[index] == "sparse":
            return deepseek_moe(config, aux_loss_free_router(config, dtype=torch.float32), config.swiglu_limit)
        return GatedMLP(config.hidden_size, config.intermediate_size, limit=config.swiglu_limit)
