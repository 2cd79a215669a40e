"""The cases of Qwen4's layers: Qwen Sparse Attention, and the token history of its n-gram embeddings."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.attention import AttentionSpec
from modeling.attention.specs.indexed import IndexerSpec, IndexQueries
from modeling.attention.specs.qsa import QSAInputs, QSASpec
from modeling.attention.specs.token_history import TokenHistorySpec
from modeling.kernels.reference.index_keys import IndexInputs
from modeling.kernels.reference.norm import Normalisation
from modeling.testing import definition
from modeling.testing.cases import Cases, Draw, rotary
from modeling.testing.kinds import TINY
from modeling.testing.kinds.dense import DenseCases
from modeling.testing.kinds.indexed import CONTEXT, NO_ROTATION, selected
from modeling.testing.lone_layer import attended

_DENSE = AttentionSpec(4, 2, 64, rotary=rotary(16))
_QWEN4: dict[str, Any] = {
    "model_type": "qwen4_exp_text",
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
}
_QWEN4 |= {"head_dim": 64, "linear_num_key_heads": 2, "linear_num_value_heads": 4, "hc_lowrank": 32}
_QWEN4 |= {"indexer_n_heads": 16, "indexer_kv_heads": 1, "indexer_head_dim": 64}
_QWEN4 |= {"indexer_budget": 24, "indexer_compress_ratio": 4, "ple_layer_ids": [1], "ngram_vocab_size_base": 100}
_QWEN4 |= {"num_experts": 2, "num_experts_per_tok": 2}


def _normed(x: Tensor, norm: Normalisation) -> Tensor:
    assert norm.weight is not None
    return x * (x.square().mean(-1, keepdim=True) + norm.eps).float().rsqrt() * (norm.weight + norm.offset)


class QSACases(Cases[QSASpec]):
    features = {
        "QSA": QSASpec(_DENSE, IndexerSpec(4, 16, 6, NO_ROTATION, CONTEXT), ratio=4),
        "QSA, rotary": QSASpec(_DENSE, IndexerSpec(16, 32, 5, rotary(16), CONTEXT), ratio=3),
    }
    models = {"Qwen4": TINY | _QWEN4}
    float32_only = ("QSA, rotary", "Qwen4")

    def inputs(self, spec: QSASpec, draw: Draw) -> QSAInputs:
        indexer = spec.indexer
        q, k = draw.tokens(indexer.heads, indexer.size), draw.tokens(indexer.size)
        weights, eps = [draw.weight(indexer.size, scale=0.5) for _ in "qk"], 1e-6
        if indexer.rotary == NO_ROTATION:
            # Each score is exact in any dtype, and many are equal: the values are small integers, and an `eps` that
            # swamps their squares makes each norm a power of two.
            eps = 2.0**30
            for x in (q, k, *weights):
                x.round_().clamp_(-2, 2)
        norms = (Normalisation(weight, eps, offset=1.0) for weight in weights)
        return QSAInputs(DenseCases().inputs(spec.dense, draw), IndexInputs(q, k, *norms))

    def define(self, spec: QSASpec, inputs: QSAInputs, positions: Tensor) -> Tensor:
        (q, k, v, _), index, ratio = inputs.attention, inputs.indexer, spec.ratio
        firsts = torch.arange(len(k) // ratio) * ratio
        means = index.k[: len(firsts) * ratio].view(len(firsts), ratio, spec.indexer.size).mean(1, keepdim=True)
        keys = definition.rotated(_normed(means, index.k_norm), spec.indexer.rotary, firsts)[:, 0]
        queries = IndexQueries(_normed(index.q, index.q_norm), torch.ones_like(index.q[..., 0]))
        complete = (positions[:, None] + 1) // ratio
        groups = selected(spec.indexer, queries, keys, positions, firsts // ratio < complete)
        token = torch.arange(len(k))
        in_open_group = (token // ratio == complete) & (token <= positions[:, None])
        visible = F.pad(groups, (0, 1))[:, token // ratio] | in_open_group
        assert spec.dense.rotary
        q, k = definition.rotated(q[positions], spec.dense.rotary, positions), definition.rotated(k, spec.dense.rotary)
        k, v = (definition.cached(x, spec.dense.cache_dtype) for x in (k, v))
        return attended(spec.dense, q, k, v, visible)

    def with_precision(self, spec: QSASpec, cache_dtype: torch.dtype | None, invariant: bool) -> QSASpec:
        return replace(spec, dense=DenseCases().with_precision(spec.dense, cache_dtype, invariant))


class TokenHistoryCases(Cases[TokenHistorySpec]):
    features = {"token history": TokenHistorySpec(3)}

    def inputs(self, spec: TokenHistorySpec, draw: Draw) -> Tensor:
        return draw.tokens(scale=30, contiguous=True).abs_().round_()

    def define(self, spec: TokenHistorySpec, inputs: Tensor, positions: Tensor) -> Tensor:
        return F.pad(inputs, (spec.length - 1, 0), value=-1).unfold(0, spec.length, 1).flip(1)[positions]
