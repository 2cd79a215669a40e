"""Merges an adapter into the base weights for good, as peft's `merge_and_unload` does."""

from collections import Counter
from dataclasses import replace
from itertools import groupby

import torch
from torch import nn

from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.loading.vision.tower import Tower
from modeling.lora.adapter import build_adapter
from modeling.lora.layers import is_normed_embedding
from modeling.lora.tensors import AdapterTensors


@torch.inference_mode(False)
@torch.no_grad()
def merge_into(model: CausalLM, tower: Tower | None, tensors: AdapterTensors, origin: str) -> None:
    """One weight is merged at a time, so that no second copy of the model is needed."""
    if tensors.classifier is not None or any(factors.bias is not None for factors in tensors.factors):
        raise ModelingError(
            f"{origin} has a classification head or lora_bias, so it cannot be a base. Merge it with peft."
        )
    for path in {factors.target.parameter.rpartition(".")[0] for factors in tensors.factors}:
        if is_normed_embedding(model.get_submodule(path)):
            raise ModelingError(f"{origin} cannot be a base: its LoRA on {path} follows a norm, so it does not merge.")
    by_weight = sorted(tensors.factors, key=lambda factors: factors.target.parameter)
    groups = (list(group) for _, group in groupby(by_weight, key=lambda factors: factors.target.parameter))
    for part in (replace(tensors, factors=[]), *(AdapterTensors(group) for group in groups)):
        for name, merged in build_adapter(model, part, merge=True).parameters.items():
            _overwrite(model, name, merged)
    if tensors.vocabulary != model.vocab_size:
        model.config.vocab_size, model.lm_head.widths = tensors.vocabulary, [tensors.vocabulary]
    if tower and tensors.tower:
        tower.write(tensors.tower.merged(tower))


def _overwrite(model: CausalLM, name: str, merged: nn.Parameter) -> None:
    held = model.get_parameter(name)
    uses = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    if held.shape == merged.shape and uses[id(held)] == 1:
        held.copy_(merged)
    else:
        path, _, attribute = name.rpartition(".")
        setattr(model.get_submodule(path), attribute, merged)
