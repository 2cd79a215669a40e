"""Connects a model's layers to their kernels, backends and storage."""

from collections.abc import Sequence

import torch
from torch import nn

from modeling.attention import LayerState
from modeling.attention.hosting import check_storage
from modeling.attention.layer import Binding, stateful_layers
from modeling.cache.layout import Layout
from modeling.devices import Device
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.layers.dispatch import bind_kernels
from modeling.registry import Resolution


def bind(model: CausalLM, resolution: Resolution, device: Device, dtype: torch.dtype) -> None:
    model.invariant = any(getattr(group.spec, "invariant", False) for group in resolution.groups)
    for module in model.modules():
        bind_kernels(module, device.kernels, model.invariant)
    layers = list(stateful_layers(model))
    for group in resolution.groups:
        binding = Binding(group.backend, group.spec)
        for index in group.layers:
            layers[index].binding, layers[index].state = binding, LayerState(index, {})
    stored = {index: group.spec for group in resolution.groups for index in group.layers}
    for backend in {id(group.backend): group.backend for group in resolution.groups}.values():
        backend.prepare([stored[index] for index in sorted(stored)], device.torch, dtype)


def attach_storage(model: nn.Module, resolution: Resolution, layout: Layout, device: Device) -> Sequence[torch.Tensor]:
    """Allocate the state of every layer. Returns the tensors whose rows are recurrent from token to token."""
    layers, recurrent, weight = list(stateful_layers(model)), [], next(model.parameters())
    for group in resolution.groups:
        for index in group.layers:
            parts = {
                p.name: group.pool.allocate(p, layout.shape(p), p.dtype or layout.dtype, device.torch)
                for p in group.parts
            }
            for part in group.parts:
                what, tensor = f"{part.name} of layer {index}, from the pool {group.pool_name!r},", parts[part.name]
                if tensor.shape != layout.shape(part):
                    raise ModelingError(f"{what} has shape {list(tensor.shape)}, not {list(layout.shape(part))}.")
                check_storage(what, Binding(group.backend, group.spec), part, tensor, layout.page_size, weight.device)
            layers[index].state = LayerState(index, parts)
            recurrent += [parts[part.name] for part in group.parts if part.recurrent]
    return recurrent
