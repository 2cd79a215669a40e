"""For a host engine that owns the KV cache: what each layer needs to store, and how to attach the host's tensors."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from modeling.attention.host_batches import HostBatches
from modeling.attention.layer import Binding, stateful_layers
from modeling.attention.spec import Spec
from modeling.attention.state import Fixed, LastTokens, LayerState, OnePer, PerImage, PerRequest, StatePart
from modeling.errors import ModelingError


def _bindings(model: nn.Module) -> list[Binding]:
    bindings = [layer.binding for layer in stateful_layers(model)]
    if None in bindings:
        raise ModelingError("This model has no backend: load it with load_model.")
    return [binding for binding in bindings if binding]


def stored_specs(model: nn.Module) -> list[Spec]:
    """For each layer, the spec that its backend runs: in the form of its pool, with this rank's heads."""
    return [binding.spec for binding in _bindings(model)]


def state_parts(model: nn.Module) -> list[tuple[StatePart, ...]]:
    """For each layer, the parts that its spec and its backend keep, with their shapes on this rank."""
    return [binding.backend.state(binding.spec) for binding in _bindings(model)]


def smallest_page(model: nn.Module) -> int:
    """The number of tokens in a page must be a multiple of this, for the model's layers and their backends."""
    return math.lcm(*(binding.page_size for binding in _bindings(model)))


def attach_state(model: nn.Module, tensors: Sequence[Mapping[str, Tensor]], page_size: int) -> None:
    """Make each layer keep its state in the host's `tensors`, by part name. Nothing is copied.

    Paged parts are [pages, entries of a page, *shape] and per-request ones [rows, *shape]. Keys and values may be views
    with any strides but for the last axis: a head-major cache is passed as `cache.transpose(1, 2)`.
    """
    bindings, parts, device = _bindings(model), state_parts(model), next(model.parameters()).device
    if len(tensors) != len(bindings):
        raise ModelingError(f"The model has {len(bindings)} layers with state, but tensors came for {len(tensors)}.")
    owners: dict[tuple[int, bool], str] = {}
    for index, (binding, layer_parts, layer_tensors) in enumerate(zip(bindings, parts, tensors, strict=True)):
        if page_size % (multiple := binding.page_size):
            raise ModelingError(f"Layer {index} needs pages of a multiple of {multiple} tokens, not {page_size}.")
        if set(layer_tensors) != {part.name for part in layer_parts}:
            raise ModelingError(
                f"Layer {index} keeps {[part.name for part in layer_parts]}, but {list(layer_tensors)} came for it."
            )
        for part in layer_parts:
            what, tensor = f"{part.name} of layer {index}", layer_tensors[part.name]
            check_storage(what, binding, part, tensor, page_size, device)
            # Window layers have a block table of their own, so they may take other pages of a full layer's tensor.
            if (owner := owners.setdefault((tensor.data_ptr(), isinstance(part.lifetime, LastTokens)), what)) != what:
                raise ModelingError(f"{owner} and {what} are the same memory.")
    batches = HostBatches(parts, tensors)
    for index, (layer, layer_tensors) in enumerate(zip(stateful_layers(model), tensors, strict=True)):
        layer.state, layer.host_batches = LayerState(index, dict(layer_tensors), page_size), batches


def check_storage(
    what: str, binding: Binding, part: StatePart, tensor: Tensor, page_size: int, device: torch.device
) -> None:
    """Refuse a tensor, from a host or a pool, that the layer's backend would misread."""
    entries = page_size // part.lifetime.tokens if isinstance(part.lifetime, OnePer) else page_size
    expected = part.shape if isinstance(part.lifetime, PerRequest | PerImage) else (entries, *part.shape)
    if isinstance(part.lifetime, Fixed):
        if tensor.shape != part.shape or tensor.any():
            raise ModelingError(f"{what} must be zeros of shape {list(part.shape)}.")
    elif tensor.shape[1:] != expected:
        raise ModelingError(f"{what} has shape {list(tensor.shape)}, but must be [any, {str(list(expected))[1:]}.")
    if part.dtype not in (None, tensor.dtype):
        raise ModelingError(f"{what} must be {part.dtype}, not {tensor.dtype}.")
    if part.dtype is None and not binding.backend.reads(tensor.dtype):
        advice = " An FP8 cache is asked for with kv_cache_dtype." * tensor.is_floating_point()
        raise ModelingError(f"{what} is {tensor.dtype}, which {type(binding.backend).__name__} does not read.{advice}")
    strided = binding.spec.kind == "dense"
    if not (tensor.is_contiguous() or (strided and tensor.stride(-1) == 1)):
        raise ModelingError(f"{what} must be contiguous{' in its last axis' if strided else ''}.")
    if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise ModelingError(f"{what} is an expanded view, whose entries are the same memory.")
    if part.on_host and device.type != "cpu":
        if not tensor.is_pinned():
            raise ModelingError(f"{what} must be in pinned host memory.")
    elif tensor.device != device:
        raise ModelingError(f"{what} is not on {device}, where the model is.")
