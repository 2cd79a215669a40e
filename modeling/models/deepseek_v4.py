"""DeepSeek-V4: compressed attention, a residual of several streams, and first layers that route by token id."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from modeling.attention import ForwardBatch, StatefulLayer
from modeling.attention.specs.compressed import CompressedInputs, CompressedSpec, Pooling
from modeling.attention.specs.indexed import IndexerSpec, IndexQueries
from modeling.layers import CausalLM, Embedding, GatedMLP, Head, Norm, RMSNorm
from modeling.layers.experts import Experts, MixtureOfExperts, Router, Routing
from modeling.layers.grouped_linear import GroupedLinear
from modeling.layers.hyper_connections import HyperConnection, HyperHead
from modeling.layers.linear import Linear, Size, Whole
from modeling.layers.rotary import context_length, rotary_from_config, rotary_width
from modeling.layers.weights import Convert, Drop, Rename, buffer, parameter, renames

PUBLISHED_NAMES = {
    "embed": "embed_tokens",
    "head": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn": "self_attn",
    "ffn": "mlp",
    "indexer.compressor": "compressor.indexer",
    "indexer.weights_proj": "compressor.indexer.scorer.weights_proj",
    "indexer.wq_b": "compressor.indexer.q_b_proj",
    "wq_a": "q_a_proj",
    "wq_b": "q_b_proj",
    "wkv": "kv_proj",
    "wgate": "gate_proj",
    "wo_a": "o_a_proj",
    "wo_b": "o_b_proj",
    "q_norm": "q_a_norm",
    "ape": "position_bias",
    "attn_sink": "sinks",
    "gate.bias": "gate.e_score_correction_bias",
    "gate.tid2eid": "tid2eid",
    "w1": "gate_proj",
    "w2": "down_proj",
    "w3": "up_proj",
}
SCORES = {"sqrtsoftplus": "sqrt_softplus", "sigmoid": "sigmoid"}


def compressed_spec(config: Any, kind: str) -> CompressedSpec:
    """The last channels of a head are rotated, in the indexer too."""
    parameters = config.rope_parameters["main" if kind == "sliding_attention" else "compress"]
    width = rotary_width(config.head_dim, parameters)
    rotary = rotary_from_config(config, width, parameters, adjacent=True, offset=config.head_dim - width)
    spec = CompressedSpec(
        config.num_attention_heads, config.head_dim, config.sliding_window, rotary, config.rms_norm_eps
    )
    if kind == "sliding_attention":
        return spec
    if kind == "heavily_compressed_attention":
        return replace(spec, ratio=config.compress_rates[kind])
    sizes = config.index_n_heads, config.index_head_dim, config.index_topk
    indexer = IndexerSpec(*sizes, replace(rotary, offset=config.index_head_dim - width), context_length(config))
    return replace(spec, ratio=config.compress_rates[kind], span=2, indexer=indexer)


class Compressor(nn.Module):
    """The weights that pool tokens into entries of `size`. Its two projections are fused into `Attention.in_proj`."""

    def __init__(self, spec: CompressedSpec, size: int, indexer: "Compressor | None" = None) -> None:
        super().__init__()
        self.position_bias = parameter(spec.ratio or 0, spec.span * size, dtype=torch.float32)
        self.kv_norm = RMSNorm(size, spec.eps)
        self.indexer = indexer

    def forward(self, projected: Mapping[str, Tensor], name: str) -> Pooling:
        values, gates = projected[f"{name}.kv_proj"], projected[f"{name}.gate_proj"]
        return Pooling(values, gates, self.position_bias, self.kv_norm.weight)


class Attention(nn.Module):
    """`in_proj` fuses every projection of the block's input, and `queries` every projection of the query latent."""

    def __init__(self, config: Any, spec: CompressedSpec) -> None:
        super().__init__()
        segments: dict[str, Size] = {"q_a_proj": config.q_lora_rank, "kv_proj": spec.size}
        queries: dict[str, Size] = {"q_b_proj": (spec.heads, spec.size)}
        if spec.ratio:
            segments |= {f"compressor.{name}_proj": spec.span * spec.size for name in ("kv", "gate")}
        if indexer := spec.indexer:
            segments |= {f"compressor.indexer.{name}_proj": spec.span * indexer.size for name in ("kv", "gate")}
            segments["compressor.indexer.scorer.weights_proj"] = indexer.heads
            queries["compressor.indexer.q_b_proj"] = Whole(indexer.heads * indexer.size)
        self.in_proj = Linear(config.hidden_size, segments)
        self.q_a_norm, self.kv_norm = RMSNorm(config.q_lora_rank, spec.eps), RMSNorm(spec.size, spec.eps)
        self.queries = Linear(config.q_lora_rank, queries, "column")
        index_compressor = Compressor(spec, indexer.size) if indexer else None
        self.compressor = Compressor(spec, spec.size, index_compressor) if spec.ratio else None
        self.sinks = parameter(spec.heads, dtype=torch.float32)
        self.attention = StatefulLayer(spec)
        self.o_a_proj = GroupedLinear(spec.heads * spec.size, config.o_lora_rank, config.o_groups)
        self.o_b_proj = Linear((config.o_groups, config.o_lora_rank), config.hidden_size, "row")

    def forward(self, x: Tensor, batch: ForwardBatch, norm: Norm) -> Tensor:
        projected = dict(zip(self.in_proj.segments, self.in_proj.split(self.in_proj(x, norm)), strict=True))
        q, *index_q = self.queries.split(self.queries(projected["q_a_proj"], self.q_a_norm))
        kv = projected["kv_proj"]
        inputs = CompressedInputs(q.unflatten(1, (-1, kv.shape[1])), kv, self.kv_norm.weight, self.sinks)
        if self.compressor:
            inputs = inputs._replace(entries=self.compressor(projected, "compressor"))
        if self.compressor and self.compressor.indexer:
            head_weights = projected["compressor.indexer.scorer.weights_proj"]
            inputs = inputs._replace(
                index_keys=self.compressor.indexer(projected, "compressor.indexer"),
                index_queries=IndexQueries(index_q[0].unflatten(1, (head_weights.shape[1], -1)), head_weights),
            )
        return self.o_b_proj(self.o_a_proj(self.attention.run(inputs, batch).flatten(1)))


def mixture(config: Any, hashed: bool) -> MixtureOfExperts:
    hidden, width, count = config.hidden_size, config.moe_intermediate_size, config.n_routed_experts
    routing = Routing(config.num_experts_per_tok, SCORES[config.scoring_func], 1, config.routed_scaling_factor)
    return MixtureOfExperts(
        Router(hidden, count, routing, correction_bias=not hashed),
        Experts(count, hidden, width, config.hidden_act, limit=config.swiglu_limit),
        GatedMLP(hidden, width, config.hidden_act, config.mlp_bias, config.swiglu_limit),
    )


class Block(nn.Module):
    def __init__(self, config: Any, index: int) -> None:
        super().__init__()
        hidden, eps = config.hidden_size, config.rms_norm_eps
        hashed = config.mlp_layer_types[index] == "hash_moe"
        self.attn_hc = HyperConnection(config.hc_mult, hidden, eps, config.hc_eps, config.hc_sinkhorn_iters)
        self.input_layernorm = RMSNorm(hidden, eps)
        self.self_attn = Attention(config, compressed_spec(config, config.layer_types[index]))
        self.ffn_hc = HyperConnection(config.hc_mult, hidden, eps, config.hc_eps, config.hc_sinkhorn_iters)
        self.post_attention_layernorm = RMSNorm(hidden, eps)
        self.mlp = mixture(config, hashed)
        self.tid2eid = buffer(config.vocab_size, config.num_experts_per_tok, dtype=torch.int32) if hashed else None

    def forward(self, streams: Tensor, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        streams = self.attn_hc(streams, lambda x: self.self_attn(x, batch, self.input_layernorm))
        experts = None if self.tid2eid is None else self.tid2eid.index_select(0, input_ids)
        return self.ffn_hc(streams, lambda x: self.mlp(x, self.post_attention_layernorm, ids=experts))


def existing_experts(table: Tensor, config: Any) -> Tensor:
    if not table.is_meta and ((table < 0) | (table >= config.n_routed_experts)).any():
        raise ValueError(f"it names experts that are not among the {config.n_routed_experts}")
    return table


class Model(CausalLM):
    weight_rules = (
        Rename(r"^model\.", ""),
        Drop(r"^mtp\."),
        *renames(PUBLISHED_NAMES),
        Rename(r"(\.self_attn.*)\.norm\.", r"\1.kv_norm."),
        Rename(r"\.hc_(attn|ffn)_", r".\1_hc."),
        Rename(r"^hc_head(_|\.hc_)", "hc_head."),
        Rename(r"\.mlp\.tid2eid$", ".tid2eid"),
        Convert(r"\.tid2eid$", existing_experts),
    )
    implemented = {
        "scoring_func": tuple(SCORES),
        "norm_topk_prob": (True,),
        "n_shared_experts": (1,),
        "num_key_value_heads": (1,),
        "attention_bias": (False,),
    }

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embed_tokens = Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(Block(config, index) for index in range(config.num_hidden_layers))
        self.hc_head = HyperHead(config.hc_mult, config.hidden_size, config.rms_norm_eps, config.hc_eps)
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = Head(self.embed_tokens, config.tie_word_embeddings)

    def forward(self, input_ids: Tensor, batch: ForwardBatch) -> Tensor:
        streams = self.embed_tokens(input_ids)[:, None].repeat(1, self.config.hc_mult, 1)
        for layer in self.layers:
            streams = layer(streams, input_ids, batch)
        return self.norm(self.hc_head.merge(streams))
