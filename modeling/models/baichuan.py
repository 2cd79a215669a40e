"""Baichuan 1 and 2: Llama, with ALiBi in the 13B models and a normalised head in the second generation.

No config key names the variant, so it is told from keys that only one of them has.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from modeling.layers import Convert, SelfAttention, alibi_slopes, renames
from modeling.models import llama


def uses_alibi(config: Any) -> bool:
    return config.max_position_embeddings is None or config.hidden_size == 5120


def is_second_generation(config: Any) -> bool:
    return config.vocab_size >= 125696 or hasattr(config, "z_loss_weight")


def normalised_head(weight: Tensor, config: Any) -> Tensor:
    return F.normalize(weight.float(), dim=-1) if is_second_generation(config) else weight


class Model(llama.Model):
    weight_rules = (*renames({"model": "", "W_pack": "qkv_proj"}), Convert(r"^lm_head\.weight$", normalised_head))
    config_defaults = llama.DEFAULTS | {"max_position_embeddings": None, "model_max_length": 4096}
    implemented = {"rope_parameters": (llama.DEFAULT_ROPE_PARAMETERS,), "tie_word_embeddings": (False,)}

    def attention(self, config: Any, index: int) -> nn.Module:
        if uses_alibi(config):
            spec = llama.attention_spec(config, rotary=None, alibi=alibi_slopes(config.num_attention_heads))
        else:
            spec = llama.attention_spec(config)
        return SelfAttention(config.hidden_size, spec)

    @property
    def context_length(self) -> int:
        return self.config.model_max_length if uses_alibi(self.config) else self.config.max_position_embeddings
