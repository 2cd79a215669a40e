"""A tiny checkpoint of any of transformers' types."""

import copy

import torch
from transformers import AutoModelForCausalLM

from tests.support.tiny import Tiny, as_trained


@torch.no_grad()
def save_any(folder, config, auto=AutoModelForCausalLM):
    """The oracle is what transformers loads from the folder."""
    torch.manual_seed(0)
    model = auto.from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32)
    for weight in model.parameters():
        weight.normal_(0, 0.15) if weight.dim() > 1 else weight.add_(torch.randn_like(weight), alpha=0.2)
    for name, stored in model.state_dict().items():
        if name.endswith(("e_score_correction_bias", "expert_bias", "layer_scalar")):
            stored.add_(torch.randn_like(stored), alpha=0.2)
        if name.endswith("q_norm.weight") and config.model_type.startswith("gemma4"):
            stored.mul_(0.25)  # Its scores have no other scale. Without one, float32's own rounding nears the bound.
    if config.model_type == "youtu":  # transformers clears this row as it loads, whatever the checkpoint holds.
        model.get_input_embeddings().weight[config.pad_token_id] = 0
    model.save_pretrained(folder)
    oracle = type(model).from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    return Tiny(folder, as_trained(oracle).eval())
