"""DeepSeek Sparse Attention (DSA): MLA over the top-k tokens that an indexer selects."""

from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from modeling.attention import ForwardBatch, StatefulLayer
from modeling.attention.specs.indexed import (
    IndexedInputs,
    IndexedSpec,
    IndexerSpec,
    IndexPooling,
    IndexQueries,
    PooledIndexSpec,
    ReusedIndexInputs,
    ReusedIndexSpec,
    Selection,
)
from modeling.attention.specs.latent import LatentInputs
from modeling.layers.linear import Linear, Size, Whole
from modeling.layers.mla import LATENT_EPS, MLA, latent_spec
from modeling.layers.norm import LayerNorm, Norm, RMSNorm
from modeling.layers.rotary import context_length
from modeling.layers.weights import parameter


def indexed_spec(config: Any, adjacent: bool = False) -> IndexedSpec:
    """The indexer rotates the first channels of its heads, and pairs them by halves unless `adjacent`."""
    latent = latent_spec(config)
    sizes = config.index_n_heads, config.index_head_dim, config.index_topk
    return IndexedSpec(latent, IndexerSpec(*sizes, replace(latent.rotary, adjacent=adjacent), context_length(config)))


class DSA(nn.Module):
    """The projections of MLA and of the indexer. With a `selection`, later layers can reuse the top-k."""

    def __init__(
        self, config: Any, spec: IndexedSpec, selection: Selection | None = None, eps: float = LATENT_EPS
    ) -> None:
        super().__init__()
        self.selection = selection
        hidden, q_rank, latent, indexer = config.hidden_size, config.q_lora_rank, spec.latent, spec.indexer
        segments = {
            "q_a_proj": q_rank,
            "kv_a_proj_with_mqa": latent.rank + latent.rotary.width,
            "indexer.wk": indexer.size,
            "indexer.weights_proj": indexer.heads,
        }
        pooled = isinstance(spec, PooledIndexSpec)
        self.qkv_a_proj = Linear(hidden, segments | {"indexer.gate": indexer.size} if pooled else segments)
        self.q_a_layernorm, self.kv_a_layernorm = RMSNorm(q_rank, eps), RMSNorm(latent.rank, eps)
        self.indexer = nn.ModuleDict({"k_norm": LayerNorm(indexer.size, LATENT_EPS)})
        if isinstance(spec, PooledIndexSpec):
            self.indexer.bias = parameter(spec.ratio, indexer.size)
        queries: dict[str, Size] = {"q_b_proj": (latent.heads, latent.head_dim)}
        queries["indexer.wq_b"] = Whole(indexer.heads * indexer.size)
        self.queries = Linear(q_rank, queries, "column")
        self.kv_b_proj = Linear(latent.rank, (latent.heads, latent.nope_dim + latent.value_dim), "column")
        self.attention = StatefulLayer(spec)
        self.o_proj = Linear((latent.heads, latent.value_dim), hidden, "row")

    def forward(self, x: Tensor, batch: ForwardBatch, norm: Norm, residual: Tensor | None = None) -> Tensor:
        spec = self.attention.spec
        heads, rank = spec.latent.heads, spec.latent.rank
        q_latent, kv, index_key, index_weights, *gates = self.qkv_a_proj.split(self.qkv_a_proj(x, norm))
        q, index_q = self.queries.split(self.queries(q_latent, self.q_a_layernorm))
        kv_b_weight = self.kv_b_proj.weight.unflatten(0, (heads, -1))
        inputs = IndexedInputs(
            LatentInputs(q.unflatten(1, (heads, -1)), self.kv_a_layernorm(kv[:, :rank]), kv[:, rank:], kv_b_weight),
            IndexQueries(index_q.unflatten(1, (spec.indexer.heads, -1)), index_weights),
            self.indexer["k_norm"](index_key),
            self.selection,
            IndexPooling(gates[0], self.indexer.get_parameter("bias")) if gates else None,
        )
        return self.o_proj(self.attention.run(inputs, batch).flatten(1), residual=residual)


class _OnSelection(StatefulLayer[ReusedIndexSpec]):
    def __init__(self, spec: ReusedIndexSpec, selection: Selection) -> None:
        super().__init__(spec)
        self.selection = selection

    def forward(
        self, q: Tensor, latent: Tensor, rotary_key: Tensor, kv_b_weight: Tensor, batch: ForwardBatch
    ) -> Tensor:
        heads = (self.spec.latent.heads, -1)
        inputs = LatentInputs(q.unflatten(1, heads), latent, rotary_key, kv_b_weight.unflatten(0, heads))
        return self.run(ReusedIndexInputs(inputs, self.selection), batch).flatten(1)


class ReusingDSA(MLA):
    """DSA without an indexer: it attends to the tokens that the last `DSA` layer has left in `selection`."""

    def __init__(self, config: Any, spec: IndexedSpec, selection: Selection, eps: float = LATENT_EPS) -> None:
        super().__init__(config, spec.latent, eps)
        self.attention = _OnSelection(ReusedIndexSpec(spec.latent, spec.indexer), selection)
