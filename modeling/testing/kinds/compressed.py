"""The cases of DeepSeek-V4's compressed attention."""

from dataclasses import replace

import torch
from torch import Tensor

from modeling.attention import RotarySpec
from modeling.attention.specs.compressed import CompressedInputs, CompressedSpec, Pooling
from modeling.attention.specs.indexed import IndexerSpec
from modeling.testing import definition
from modeling.testing.cases import Cases, Draw, rotary
from modeling.testing.kinds import TINY
from modeling.testing.kinds.indexed import CONTEXT, index_queries, selected

_WINDOW = CompressedSpec(16, 64, 12, rotary(16, adjacent=True, offset=48), eps=1e-6)
_INDEXER = IndexerSpec(16, 16, 6, rotary(8, adjacent=True, offset=8), CONTEXT)
_V4 = {"model_type": "deepseek_v4", "compress_ratios": [0, 4, 128], "sliding_window": 8, "num_hash_layers": 0}
_V4 |= {"head_dim": 32, "qk_rope_head_dim": 8, "q_lora_rank": 32, "o_groups": 2, "o_lora_rank": 16}
_V4 |= {"n_routed_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "num_key_value_heads": 1}
_V4 |= {"index_n_heads": 32, "index_head_dim": 16, "index_topk": 256}


def _normed(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _entries(spec: CompressedSpec, pooling: Pooling, rope: RotarySpec) -> Tensor:
    """[entries, size] of all whole groups, rotated."""
    assert spec.ratio
    entry, size = torch.arange(len(pooling.values) // spec.ratio), len(pooling.norm)
    offset = torch.arange(spec.span * spec.ratio)
    token, share = (entry[:, None] + 1 - spec.span) * spec.ratio + offset, offset // spec.ratio
    values, gates = (x.view(-1, spec.span, size)[token.clamp(min=0), share] for x in pooling[:2])
    gates = gates + pooling.bias.view(spec.ratio, spec.span, size)[offset % spec.ratio, share]
    pooled = (gates.where(token[..., None] >= 0, -torch.inf).softmax(1) * values).sum(1)
    return definition.rotated((_normed(pooled, spec.eps) * pooling.norm)[:, None], rope, entry * spec.ratio)[:, 0]


class CompressedCases(Cases[CompressedSpec]):
    features = {
        "compressed": replace(_WINDOW, ratio=16),
        "compressed, overlapping": replace(_WINDOW, ratio=4, span=2, indexer=replace(_INDEXER, top_k=CONTEXT)),
        "compressed, indexed": replace(_WINDOW, ratio=4, span=2, indexer=_INDEXER),
        "compressed, only a window": _WINDOW,
    }
    float32_only = ("compressed, indexed",)
    models = {"DeepSeek-V4": TINY | _V4}

    def inputs(self, spec: CompressedSpec, draw: Draw) -> CompressedInputs:
        def pooling(size: int, ratio: int) -> Pooling:
            values, gates = draw.tokens(spec.span * size), draw.tokens(spec.span * size)
            return Pooling(values, gates, draw.weight(ratio, spec.span * size, dtype=torch.float32), draw.weight(size))

        return CompressedInputs(
            q=draw.tokens(spec.heads, spec.size, contiguous=True),
            kv=draw.tokens(spec.size),
            kv_norm=draw.weight(spec.size),
            sinks=draw.weight(spec.heads, dtype=torch.float32),
            entries=pooling(spec.size, spec.ratio) if spec.ratio else None,
            index_keys=pooling(spec.indexer.size, spec.ratio) if spec.indexer and spec.ratio else None,
            index_queries=index_queries(spec.indexer, draw) if spec.indexer else None,
        )

    def define(self, spec: CompressedSpec, inputs: CompressedInputs, positions: Tensor) -> Tensor:
        vectors = definition.rotated((_normed(inputs.kv, spec.eps) * inputs.kv_norm)[:, None], spec.rotary)[:, 0]
        distance = positions[:, None] - torch.arange(len(vectors))
        visible = (distance >= 0) & (distance < spec.window)
        if spec.ratio and inputs.entries:
            entries = _entries(spec, inputs.entries, spec.rotary)
            closed = torch.arange(len(entries)) < (positions[:, None] + 1) // spec.ratio
            if spec.indexer and inputs.index_keys and inputs.index_queries:
                keys = _entries(spec, inputs.index_keys, spec.indexer.rotary)
                closed = selected(spec.indexer, inputs.index_queries, keys, positions, closed)
            vectors, visible = torch.cat([vectors, entries]), torch.cat([visible, closed], 1)
        q = definition.rotated(_normed(inputs.q[positions], spec.eps), spec.rotary, positions)
        weights = definition.softmax(torch.einsum("qhd,kd->hqk", q, vectors) * spec.size**-0.5, visible, inputs.sinks)
        return definition.rotated(torch.einsum("hqk,kd->qhd", weights, vectors), spec.rotary, -positions)

    def tolerance_factor(self, spec: CompressedSpec) -> float:
        return 2.0  # Norms and RoPE round before and after attention.
