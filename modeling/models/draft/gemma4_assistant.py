"""Gemma 4's assistants: a few narrow layers that have only queries, and attend to the target's keys and values.

All drafts of a round have the position of the last token, and see only the keys before it.
"""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from modeling.attention import AttentionSpec, ForwardBatch, RadixAttention
from modeling.attention.specs.variants import SharedKVAttention
from modeling.errors import ModelingError
from modeling.layers import Drop, Linear, Norm, Rename, rotary_from_config
from modeling.layers.draft_head import CachelessHead, Pick
from modeling.layers.weights import buffer
from modeling.models import gemma4_text


class Attention(gemma4_text.SharedAttention):
    """It runs at the position of the last key. So the query is turned one step further, and the window is shorter."""

    def __init__(self, config: Any, index: int, source: RadixAttention) -> None:
        layer_config = config.per_layer_config[index]
        sizes = (config.num_attention_heads, layer_config.num_key_value_heads, layer_config.head_dim)
        rotary = rotary_from_config(config, sizes[2], config.rope_parameters[config.layer_types[index]])
        window = source.spec.window and min(source.spec.window, config.sliding_window) - 1
        super().__init__(config, SharedKVAttention(source, AttentionSpec(*sizes, 0, 1.0, window, rotary=rotary)))
        self.attention.kv_quantiser, self.rotary = source.kv_quantiser, rotary

    def fill_buffers(self, device: torch.device, dtype: torch.dtype) -> None:
        channels = torch.eye(self.attention.spec.dense.head_dim, device=device)[:, None]
        self.one_step = (
            replace(self.rotary, mscale=1.0).apply(channels, channels.new_ones(len(channels)))[:, 0].to(dtype)
        )

    def queries(self, x: Tensor, norm: Norm) -> Tensor:
        return super().queries(x, norm) @ self.one_step


class ClusteredHead(nn.Module):
    """Scores only the tokens of the clusters whose centroids score highest."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.top_k = config.centroid_intermediate_top_k
        self.centroids = Linear(config.hidden_size, config.num_centroids)
        self.token_ordering = buffer(config.vocab_size, dtype=torch.int64)

    def forward(self, hidden: Tensor, weight: Tensor) -> Tensor:
        clusters = self.token_ordering.view(len(self.centroids.weight), -1)
        ids = clusters[self.centroids(hidden).topk(self.top_k).indices].flatten(1)
        scores = (F.embedding(ids, weight) @ hidden[:, :, None])[:, :, 0]
        return hidden.new_full((len(hidden), len(weight)), -torch.inf).scatter_(1, ids, scores)


class Model(CachelessHead):
    description = "a Gemma 4 assistant"

    def __init__(self, config: Any, target: Any) -> None:
        super().__init__(config)
        unused, head = (
            ("lm_head", "model.embed_tokens") if config.tie_word_embeddings else ("model.embed_tokens", "lm_head")
        )
        self.weight_rules = (Drop(rf"^{unused}\."), Rename(rf"^{head}\.", "lm_head."), Rename(r"^model\.", ""))
        hidden, self.feature_shape = config.hidden_size, (config.backbone_hidden_size,)
        self.pre_projection = Linear(2 * config.backbone_hidden_size, hidden)
        self.layers = nn.ModuleList(
            gemma4_text.Block(config, index, Attention(config, index, _source(target, config, index)))
            for index in range(config.num_hidden_layers)
        )
        self.norm, self.lm_head = gemma4_text.new_norm(config), Linear(hidden, config.vocab_size)
        self.post_projection = Linear(hidden, config.backbone_hidden_size)
        self.masked_embedding = ClusteredHead(config) if config.use_ordered_embeddings else None

    def fill_buffers(self, device: torch.device, dtype: torch.dtype) -> None:
        for module in self.layers.modules():
            if isinstance(module, Attention):
                module.fill_buffers(device, dtype)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.masked_embedding(hidden, self.lm_head.weight) if self.masked_embedding else self.lm_head(hidden)

    def draft(self, anchors: Tensor, features: Tensor, batch: ForwardBatch, count: int, pick: Pick) -> Tensor:
        tokens = [anchors]
        for k in range(count):
            embeddings = gemma4_text.scaled(self.embed_tokens(tokens[k]), self.config.backbone_hidden_size**0.5)
            x = self.pre_projection(torch.cat([embeddings, features], -1))
            for layer in self.layers:
                x = layer(x, batch)
            x = self.norm(x)
            tokens.append(pick(self.logits(x), k))
            features = self.post_projection(x)
        return torch.stack(tokens[1:])


def _source(target: Any, config: Any, index: int) -> RadixAttention:
    """The target's last attention with a KV cache of its own that is of the type of the assistant's layer `index`."""
    kind, ours = config.layer_types[index], config.per_layer_config[index]
    for layer in reversed(range(gemma4_text.first_shared_layer(target.config))):
        if target.config.layer_types[layer] == kind:
            theirs = target.config.per_layer_config[layer]
            if (ours.num_key_value_heads, ours.head_dim) == (theirs.num_key_value_heads, theirs.head_dim):
                return target.layers[layer].self_attn.attention
    raise ModelingError(f"the model has no {kind} layer with {ours.num_key_value_heads} KV heads of {ours.head_dim}")
