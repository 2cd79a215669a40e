"""Carries out a load plan: allocates and fills the weights, binds kernels and backends, and allocates the KV cache."""

from functools import partial

import psutil
import torch

from modeling.attention import EveryToken, LayerState
from modeling.attention.hosting import check_storage
from modeling.attention.layer import Binding, stateful_layers
from modeling.cache.layout import Layout, format_bytes
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.layers.dispatch import bind_kernels
from modeling.loading.elastic_pool import ElasticPool
from modeling.loading.plan import LoadPlan
from modeling.loading.weights import allocate, randomise, weight_bytes


@torch.inference_mode(False)
@torch.no_grad()
def materialise(plan: LoadPlan) -> CausalLM:
    """The plan's model, ready to run once it has a KV cache."""
    model, device = plan.model, plan.device
    if plan.weight_bytes > (free := device.free_memory()):
        raise ModelingError(
            f"The weights take {format_bytes(plan.weight_bytes)} in {plan.dtype}, "
            f"but {device.name} has {format_bytes(free)} free."
        )
    if (on_host := weight_bytes(model, plan.dtype, on_host=True)) > (free := psutil.virtual_memory().available):
        raise ModelingError(
            f"The tables that stay in host memory take {format_bytes(on_host)}, but it has {format_bytes(free)} free."
        )
    with device.active():
        allocate(model, device.torch, plan.dtype)
        model.fill_buffers(device.torch, plan.dtype)
        if plan.checkpoint:
            plan.checkpoint.load()
        else:
            randomise(model)
        _bind(plan)
    return model


def _bind(plan: LoadPlan) -> None:
    model, groups = plan.model, plan.resolution.groups
    model.invariant = plan.options.deterministic
    for module in model.modules():
        bind_kernels(module, plan.device.kernels, model.invariant)
    layers = list(stateful_layers(model))
    for group in groups:
        binding = Binding(group.backend, group.spec)
        for index in group.layers:
            layers[index].binding = binding
            layers[index].state = LayerState(index, {})
    specs = {index: group.spec for group in groups for index in group.layers}
    for backend in {id(group.backend): group.backend for group in groups}.values():
        backend.prepare([specs[index] for index in sorted(specs)], plan.device.torch, plan.dtype)


def allocate_cache(plan: LoadPlan, layout: Layout, elastic: ElasticPool | None = None) -> list[torch.Tensor]:
    """Give every layer its KV cache or other state. Returns the tensors that hold recurrent state."""
    layers = list(stateful_layers(plan.model))
    device = next(plan.model.parameters()).device
    recurrent = []
    for group in plan.resolution.groups:
        for index in group.layers:
            tensors: dict[str, torch.Tensor] = {}
            for part in group.parts:
                if elastic and isinstance(part.lifetime, EveryToken):
                    elastic.add(part, partial(tensors.__setitem__, part.name))
                    continue
                what = f"{part.name} of layer {index}, from the pool {group.pool_name!r},"
                shape = layout.shape(part)
                tensor = group.pool.allocate(part, shape, part.dtype or layout.dtype, plan.device.torch)
                if tensor.shape != shape:
                    raise ModelingError(f"{what} has shape {list(tensor.shape)}, not {list(shape)}.")
                check_storage(what, Binding(group.backend, group.spec), part, tensor, layout.page_size, device)
                tensors[part.name] = tensor
            layers[index].state = LayerState(index, tensors)
            recurrent += [tensors[part.name] for part in group.parts if part.recurrent]
    return recurrent
