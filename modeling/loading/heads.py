"""Sequence classifiers and reward models, with the head `score` in place of the LM head, or a value head too."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling import checks
from modeling.errors import ModelingError
from modeling.layers import CausalLM, Head
from modeling.loading.source import Source
from modeling.loading.weight_files import read_weight_file

_VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")
_VALUE_HEAD_NAMES = ("v_head.summary.weight", "v_head.summary.bias")


class ValueHead(NamedTuple):
    """LLaMA-Factory's reward head, which scores an input's last token, even if that is the padding token."""

    weight: Tensor
    bias: Tensor


def read_value_head(weights: Source | Mapping[str, Any] | None, model: CausalLM) -> ValueHead | None:
    """The value head of a folder or a state dict, in float32 on the model's device, if there is one."""
    if isinstance(weights, Source) and (file := next((file for file in _VALUE_HEAD_FILES if file in weights), None)):
        origin = str(weights.fetch(file))
        tensors: Mapping[str, Any] = {stored.name: stored.tensor for stored in read_weight_file(weights.fetch(file))}
    elif isinstance(weights, Mapping) and all(name in weights for name in _VALUE_HEAD_NAMES):
        origin, tensors = "The mapping", weights
    else:
        return None
    shapes = [list(tensors[name].shape) for name in _VALUE_HEAD_NAMES if name in tensors]
    if shapes != (wanted := [[1, model.config.hidden_size], [1]]):
        raise ModelingError(f"{origin} must hold {' and '.join(_VALUE_HEAD_NAMES)} of shapes {wanted}, not {shapes}.")
    device = next(model.parameters()).device
    return ValueHead(*(tensors[name].detach().to(device, torch.float32, copy=True) for name in _VALUE_HEAD_NAMES))


class ClassifierHead(Head):
    """The last hidden state to a logit for each label. Like any head, it is never quantised."""

    def __init__(self, hidden: int, labels: int) -> None:
        super(Head, self).__init__(hidden, labels)


def make_classifier(model: CausalLM) -> None:
    """Put the head `score` in place of the LM head, on the meta device, unless the model's code has done so."""
    labels = checks.integer("The number of labels", model.config.num_labels, least=1)
    if model.lm_head is not None:
        model.add_module("score", ClassifierHead(model.remove_lm_head().weight.shape[1], labels))
