"""The cases of DeepSeek Sparse Attention."""

from dataclasses import replace

import torch
from torch import Tensor

from modeling.attention import RotarySpec
from modeling.attention.specs.indexed import (
    IndexedInputs,
    IndexedSpec,
    IndexerSpec,
    IndexPooling,
    IndexQueries,
    PooledIndexSpec,
)
from modeling.attention.specs.latent import LatentSpec
from modeling.testing import definition
from modeling.testing.cases import Cases, Draw, rotary
from modeling.testing.kinds.latent import DEEPSEEK, latent_attention, latent_inputs

CONTEXT = 4096
_LATENT = LatentSpec(16, 128, 32, 32, rotary(32, adjacent=True), scale=0.1)
NO_ROTATION = RotarySpec((0.0,) * 4)


def index_queries(indexer: IndexerSpec, draw: Draw) -> IndexQueries:
    return IndexQueries(draw.tokens(indexer.heads, indexer.size), draw.tokens(indexer.heads))


def selected(indexer: IndexerSpec, queries: IndexQueries, keys: Tensor, positions: Tensor, visible: Tensor) -> Tensor:
    """`visible` [queries, entries], cut down to each query's best. `keys` [entries, size] are rotated."""
    products = torch.einsum("qhd,kd->qhk", definition.rotated(queries.q[positions], indexer.rotary, positions), keys)
    scores = (queries.weights[positions][..., None] * products.relu()).sum(1).where(visible, -torch.inf)
    return visible & (scores.argsort(dim=1, descending=True, stable=True).argsort(1) < indexer.top_k)


class IndexedCases(Cases[IndexedSpec]):
    features = {
        "indexed": IndexedSpec(_LATENT, IndexerSpec(16, 16, 24, NO_ROTATION, CONTEXT)),
        "indexed, rotary": IndexedSpec(_LATENT, IndexerSpec(16, 16, 8, rotary(8), CONTEXT)),
    }
    float32_only = ("indexed, rotary",)
    models = {
        "DeepSeek-V3.2": DEEPSEEK
        | {"model_type": "deepseek_v32", "index_n_heads": 16, "index_head_dim": 128, "index_topk": 1024}
    }

    def inputs(self, spec: IndexedSpec, draw: Draw) -> IndexedInputs:
        queries, key = index_queries(spec.indexer, draw), draw.tokens(spec.indexer.size, contiguous=True)
        if spec.indexer.rotary == NO_ROTATION:  # Small integers make each score exact in any dtype, and many equal.
            for x in (*queries, key):
                x.round_().clamp_(-2, 2)
        return IndexedInputs(latent_inputs(spec.latent, draw), queries, key)

    def define(self, spec: IndexedSpec, inputs: IndexedInputs, positions: Tensor) -> Tensor:
        keys = definition.rotated(inputs.index_key[:, None], spec.indexer.rotary)[:, 0]
        visible = selected(
            spec.indexer, inputs.index_queries, keys, positions, positions[:, None] >= torch.arange(len(keys))
        )
        return latent_attention(spec.latent, inputs.latent, positions, visible)

    def tolerance_factor(self, spec: IndexedSpec) -> float:
        return 2.0  # The absorbed form rounds twice more.


_NO_ROPE = RotarySpec(())
_POOLED = PooledIndexSpec(replace(_LATENT, rotary=_NO_ROPE), IndexerSpec(16, 16, 5, _NO_ROPE, CONTEXT), ratio=4)
_GLM = {"model_type": "glm5_next_text", "qk_rope_head_dim": 0, "index_n_heads": 16, "index_topk": 16, "index_kpool": 4}
_GLM |= {"linear_num_heads": 2, "linear_head_dim": 32, "pad_token_id": None, "index_topk_pattern": "FFS"}


class PooledIndexCases(Cases[PooledIndexSpec]):
    features = {"pooled index": _POOLED, "pooled index, groups of 3": replace(_POOLED, ratio=3)}
    float32_only = ("pooled index, groups of 3", "GLM-5.3")
    models = {"GLM-5.3": DEEPSEEK | _GLM | {"layer_types": ["linear_attention", *["full_attention"] * 2]}}

    def inputs(self, spec: PooledIndexSpec, draw: Draw) -> IndexedInputs:
        inputs = IndexedCases().inputs(spec, draw)
        pooling = IndexPooling(draw.tokens(spec.indexer.size), draw.weight(spec.ratio, spec.indexer.size))
        if spec == _POOLED:  # Each channel of a group's key is one token's small integer, so scores are exact.
            for x in (*inputs.index_queries, inputs.index_key):
                x.round_().clamp_(-2, 2)
            pooling.gates.round_().clamp_(-2, 2).mul_(4096)
            pooling.bias.copy_(1024 * pooling.bias.argsort(0))
        return inputs._replace(pooling=pooling)

    def define(self, spec: PooledIndexSpec, inputs: IndexedInputs, positions: Tensor) -> Tensor:
        assert inputs.pooling
        tokens, ratio = torch.arange(len(inputs.index_key)), spec.ratio
        whole = len(tokens) // ratio
        keys, gates = (
            x[: whole * ratio].unflatten(0, (whole, ratio)) for x in (inputs.index_key, inputs.pooling.gates)
        )
        keys, complete = ((gates + inputs.pooling.bias).softmax(1) * keys).sum(1), (positions[:, None] + 1) // ratio
        groups = selected(spec.indexer, inputs.index_queries, keys, positions, torch.arange(whole) < complete)
        visible = (tokens // ratio == complete) & (tokens <= positions[:, None])
        visible[:, : whole * ratio] |= groups.repeat_interleave(ratio, 1)
        return latent_attention(spec.latent, inputs.latent, positions, visible)

    def tolerance_factor(self, spec: PooledIndexSpec) -> float:
        return IndexedCases().tolerance_factor(spec)
