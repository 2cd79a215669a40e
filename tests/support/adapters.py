"""Adapters for tiny models, made and judged by peft."""

import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model

from tests.support.tiny import Tiny, load_oracle


def live_adapter(base_folder, seed=0, resize=None, **settings):
    """A PeftModel in which everything that trains has moved well away from its start."""
    torch.manual_seed(seed)
    model = load_oracle(base_folder)
    if resize:
        model.resize_token_embeddings(resize, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | settings
    with warnings.catch_warnings(action="ignore"):
        model = get_peft_model(model, LoraConfig(**settings))
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.05 * torch.randn_like(parameter))
    return model.eval()


def save_adapter(base_folder, folder, seed=0, resize=None, **settings):
    """The oracle is what peft loads from the saved folder."""
    with warnings.catch_warnings(action="ignore"):
        live_adapter(base_folder, seed, resize, **settings).save_pretrained(folder)
        base = load_oracle(base_folder)
        if resize:
            base.resize_token_embeddings(resize, mean_resizing=False)
        return Tiny(folder, PeftModel.from_pretrained(base, folder).eval())
