"""The cases of chunked attention, and of layers that reuse an earlier layer's KV cache or top-k selection."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from modeling.attention import AttentionInputs
from modeling.attention.specs.variants import ChunkedSpec
from modeling.testing import definition
from modeling.testing.cases import Cases, Draw, map_tensors
from modeling.testing.kinds import TINY
from modeling.testing.kinds.dense import DenseCases
from modeling.testing.kinds.latent import DEEPSEEK

_LLAMA4 = {"model_type": "llama4_text", "head_dim": 64, "attention_chunk_size": 48, "no_rope_layer_interval": 3}
_LLAMA4 |= {"moe_layers": [], "intermediate_size_mlp": 128}
_GEMMA4 = {"model_type": "gemma4_text", "head_dim": 16, "global_head_dim": 32, "hidden_size_per_layer_input": 0}
_GEMMA4 |= {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "sliding_window": 9}
_GLM = {"model_type": "glm_moe_dsa", "index_n_heads": 16, "index_head_dim": 128, "index_topk": 24}


class ChunkedCases(Cases[ChunkedSpec]):
    features = {"chunks of 48": ChunkedSpec(DenseCases.features["rotary"], 48)}
    models = {"Llama 4": TINY | _LLAMA4}

    def inputs(self, spec: ChunkedSpec, draw: Draw) -> AttentionInputs:
        return DenseCases().inputs(spec.dense, draw)

    def define(self, spec: ChunkedSpec, inputs: AttentionInputs, positions: Tensor) -> Tensor:
        outputs = []
        for start in range(0, len(inputs.q), spec.chunk):
            q, k, v, *_ = map_tensors(lambda x, start=start: x[start : start + spec.chunk], inputs)  # type: ignore[misc]
            outputs.append(definition.attention(spec.dense, q, k, v))
        return torch.cat(outputs)[positions]

    def with_precision(self, spec: ChunkedSpec, cache_dtype: torch.dtype | None, invariant: bool) -> ChunkedSpec:
        return replace(spec, dense=DenseCases().with_precision(spec.dense, cache_dtype, invariant))


class _OnlyInModels(Cases):
    """Such a layer's inputs are in a backend's own form, so its models are compared with the `torch` backend."""

    features = {}

    def inputs(self, spec: Any, draw: Draw) -> Any:
        raise NotImplementedError

    def define(self, spec: Any, inputs: Any, positions: Tensor) -> Tensor:
        raise NotImplementedError


class SharedKVCases(_OnlyInModels):
    models = {"Gemma 4": TINY | _GEMMA4 | {"layer_types": ["sliding_attention", "full_attention"] * 2}}


class ReusedIndexCases(_OnlyInModels):
    models = {"GLM-5": DEEPSEEK | _GLM | {"index_topk_pattern": "FSS"}}
    float32_only = ("GLM-5",)
