"""EXAONE 3 and 3.5: Llama under names like GPT-2's."""

from typing import Any

from torch import nn

from modeling.layers import GatedMLP, renames
from modeling.models import llama


class Model(llama.Model):
    weight_rules = (
        *renames({"transformer": "", "wte": "embed_tokens", "h": "layers", "ln_f": "norm"}),
        *renames({"ln_1": "input_layernorm", "ln_2": "post_attention_layernorm"}),
        *renames({"attn.attention": "self_attn", "out_proj": "o_proj"}),
        *renames({"c_fc_0": "gate_proj", "c_fc_1": "up_proj", "c_proj": "down_proj"}),
    )
    config_defaults = llama.DEFAULTS | {"tie_word_embeddings": True, "intermediate_size": None, "rms_norm_eps": 1e-5}
    config_aliases = {
        "num_hidden_layers": "num_layers",
        "rms_norm_eps": "layer_norm_epsilon",
        "hidden_act": "activation_function",
    }

    def feed_forward(self, config: Any, index: int) -> nn.Module:
        return GatedMLP(config.hidden_size, config.intermediate_size or 4 * config.hidden_size, config.hidden_act)
