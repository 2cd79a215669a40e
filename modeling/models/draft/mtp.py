"""Multi-token prediction (MTP): one more block, trained with the model and stored in its checkpoint."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from modeling.attention import ForwardBatch
from modeling.layers import Drop, Linear, Rename, RMSNorm, renames
from modeling.layers.draft_head import DraftHead
from modeling.layers.gated_residual import StreamNorm
from modeling.layers.hyper_connections import HyperHead
from modeling.layers.weights import Rules
from modeling.models import deepseek_v4, llama, qwen4_text


class MTP(DraftHead):
    """norm(block(eh_proj([enorm(embedding); hnorm(hidden)]))), with the target's embedding and LM head."""

    def __init__(self, target: Any) -> None:
        super().__init__(config := target.config)
        self.weight_rules = (*self.select_tensors(config), *target.weight_rules)
        self.enorm, self.hnorm, self.norm = (target.new_norm(config) for _ in range(3))
        self.eh_proj = Linear(2 * config.hidden_size, config.hidden_size)
        self.layers = nn.ModuleList(self.blocks(target))

    def select_tensors(self, config: Any) -> Rules:
        """Rules that drop the target's tensors, and name the block's as those of its first layer."""
        prefix = rf"(?:model\.)?(?:language_model\.)?layers\.{config.num_hidden_layers}\."
        return (
            Drop(rf"^(?!{prefix})|\.(embed_tokens|shared_head\.head)\."),
            Rename(rf"^{prefix}(shared_head\.)?(?=(enorm|hnorm|eh_proj|norm)\.)", ""),
            Rename(rf"^{prefix}", "layers.0."),
        )

    def blocks(self, target: Any) -> list[nn.Module]:
        return [target.block(target.config, target.config.num_hidden_layers - 1)]

    def forward(self, input_ids: Tensor, batch: ForwardBatch, features: Tensor) -> Tensor:  # type: ignore[override]
        x = self.eh_proj(torch.cat([self.enorm(self.embed_tokens(input_ids)), self.hnorm(features)], -1))
        for layer in self.layers:
            x = layer(x, batch)
        return self.norm(x)


class Glm5MTP(MTP):
    def blocks(self, target: Any) -> list[nn.Module]:
        """The block has an indexer of its own, even where the target's last layer has none."""
        config = copy.copy(target.config)
        config.indexer_types, config.mlp_layer_types = ["full"], ["sparse"]
        return [target.block(config, 0)]


class Glm5NextMTP(MTP):
    def blocks(self, target: Any) -> list[nn.Module]:
        """Sparse attention and experts, on a plain residual stream."""
        config = copy.copy(target.config)
        config.layer_types, config.indexer_types, config.mlp_layer_types = ["indexed_attention"], ["full"], ["sparse"]
        return [
            llama.Block(target.attention(config, 0), target.feed_forward(config, 0), lambda: target.new_norm(config))
        ]


class NemotronMTP(MTP):
    """Nemotron 3's MTP has several of the family's layers: attention, and then experts."""

    def select_tensors(self, config: Any) -> Rules:
        return (
            Drop(r"^(?!mtp\.)"),
            Rename(r"^mtp\.layers\.0\.(?=(enorm|hnorm|eh_proj)\.)", ""),
            Rename(r"^mtp\.layers\.\d+\.final_layernorm\.", "norm."),
            Rename(r"^mtp\.", ""),
        )

    def blocks(self, target: Any) -> list[nn.Module]:
        return [target.block_of_kind(target.config, kind) for kind in target.config.mtp_layers_block_type]


class QwenMTP(MTP):
    def select_tensors(self, config: Any) -> Rules:
        names = {"mtp": "", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm", "fc": "eh_proj"}
        return (Drop(r"^(?!mtp\.)"), Drop(r"^mtp\.layers\.[1-9]"), *renames(names))

    def blocks(self, target: Any) -> list[nn.Module]:
        kinds = target.config.layer_types
        return [target.block(target.config, max(i for i, kind in enumerate(kinds) if kind == "full_attention"))]


class Qwen4MTP(DraftHead):
    """Qwen4's MTP goes on from the target's residual streams, and has a gated mean of its own to merge them."""

    weight_rules = (
        Drop(r"^(?!mtp\.)|^mtp\.layers\.[1-9]"),
        *renames({"mtp": "", "pre_fc_norm_embedding": "enorm", "pre_fc_norm_hidden": "hnorm"}),
        *qwen4_text.Model.weight_rules,
    )

    def __init__(self, target: Any) -> None:
        super().__init__(config := target.config)
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.aux_layer_ids = (config.num_hidden_layers,)
        self.feature_shape = (config.hc_count, hidden)
        self.enorm, self.hnorm = RMSNorm(hidden, eps, offset=1.0), StreamNorm(config.hc_count, hidden, eps)
        self.fc_embedding, self.fc_hidden = Linear(hidden, hidden), Linear(hidden, hidden)
        block = qwen4_text.Block(config, target.full_attention(config), target.feed_forward(config, 0))
        self.layers, self.norm = nn.ModuleList([block]), target.final_norm(config)

    def features(self, aux_hidden_states: Sequence[Tensor], hidden: Tensor) -> Tensor:
        return aux_hidden_states[0]

    def forward(self, input_ids: Tensor, batch: ForwardBatch, features: Tensor) -> Tensor:  # type: ignore[override]
        streams = self.fc_hidden(self.hnorm(features).flatten(0, 1)).view_as(features)
        streams = streams + self.fc_embedding(self.embed_tokens(input_ids), self.enorm)[:, None]
        return self.layers[0](streams, input_ids, batch).clone()

    def logits(self, hidden: Tensor) -> Tensor:
        return self.apply_head(self.norm(hidden))


class DeepseekV4MTP(DraftHead):
    """DeepSeek-V4's MTP goes on from the target's residual streams, and merges them with a separate head."""

    weight_rules = (
        Drop(r"^(?!mtp\.0\.)|^mtp\.0\.(emb|embed|head)\."),
        Rename(r"^mtp\.0\.(?=(enorm|hnorm|e_proj|h_proj|norm)\.|hc_head)", ""),
        Rename(r"^mtp\.0\.", "layers.0."),
        *deepseek_v4.Model.weight_rules,
    )

    def __init__(self, target: Any) -> None:
        super().__init__(config := target.config)
        hidden, eps = config.hidden_size, config.rms_norm_eps
        self.aux_layer_ids = (config.num_hidden_layers,)
        self.feature_shape = (config.hc_mult, hidden)
        self.enorm, self.hnorm, self.norm = (RMSNorm(hidden, eps) for _ in range(3))
        self.e_proj, self.h_proj = Linear(hidden, hidden), Linear(hidden, hidden)
        block_config = copy.copy(config)
        block_config.layer_types, block_config.mlp_layer_types = ["sliding_attention"], ["moe"]
        self.layers = nn.ModuleList([deepseek_v4.Block(block_config, 0)])
        self.hc_head = HyperHead(config.hc_mult, hidden, eps, config.hc_eps)

    def features(self, aux_hidden_states: Sequence[Tensor], hidden: Tensor) -> Tensor:
        return aux_hidden_states[0]

    def forward(self, input_ids: Tensor, batch: ForwardBatch, features: Tensor) -> Tensor:  # type: ignore[override]
        streams = self.h_proj(features.flatten(0, 1), self.hnorm).view_as(features)
        streams = streams + self.e_proj(self.embed_tokens(input_ids), self.enorm)[:, None]
        return self.layers[0](streams, input_ids, batch)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.apply_head(self.hc_head.merge(hidden), self.norm)


HEADS: dict[str, type[DraftHead]] = {
    "deepseek_v3": MTP,
    "deepseek_v32": MTP,
    "deepseek_v4": DeepseekV4MTP,
    "glm4_moe": MTP,
    "glm4_moe_lite": MTP,
    "glm5_next_text": Glm5NextMTP,
    "glm_moe_dsa": Glm5MTP,
    "nemotron_h": NemotronMTP,
    "qwen3_next": QwenMTP,
    "qwen3_5_text": QwenMTP,
    "qwen3_5_moe_text": QwenMTP,
    **dict.fromkeys(("qwen4_text", "qwen4_moe_text", "qwen4_exp_text"), Qwen4MTP),
}
"""By the target's model type."""
