"""DSpark for Gemma 4: DFlash with that family's global layers in place of Qwen3's."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from modeling.attention import AttentionSpec
from modeling.attention.specs.block import BlockSpec
from modeling.layers import Norm, rotary_from_config
from modeling.models import gemma4_text
from modeling.models.draft import dflash


class Attention(dflash.Attention):
    """Values are normed too, with no weight, and may come from `k_proj`."""

    def keys_and_values(self, x: Tensor, norm: Norm | None = None) -> tuple[Tensor, Tensor]:
        k, *v = map(self.heads, self.kv_proj.split(self.kv_proj(x, norm)))
        return self.k_norm(k), F.rms_norm(v[0] if v else k, k.shape[-1:], eps=self.k_norm.eps)


class Model(dflash.Model):
    def block(self, config: Any, index: int) -> nn.Module:
        layer_config = config.per_layer_config[index]
        sizes = (config.num_attention_heads, layer_config.num_key_value_heads, layer_config.head_dim)
        rotary = rotary_from_config(config, layer_config.head_dim, config.rope_parameters["full_attention"])
        spec = BlockSpec(AttentionSpec(*sizes, scale=1.0, rotary=rotary), config.block_size)
        attention = Attention(config, spec, ("k_proj",) if config.attention_k_eq_v else ("k_proj", "v_proj"))
        return gemma4_text.Block(config, index, attention)

    def embed(self, input_ids: Tensor) -> Tensor:
        return gemma4_text.scaled(self.embed_tokens(input_ids), self.config.hidden_size**0.5)
