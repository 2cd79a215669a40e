"""A model's parameters: built with no storage, sized, allocated and untied."""

from collections.abc import Callable
from typing import Any

import torch
from accelerate import init_empty_weights
from torch import nn

from modeling import checks
from modeling.arrays import host_table
from modeling.errors import ModelingError
from modeling.kernels.reference.narrow import NarrowWeight, as_held
from modeling.kernels.reference.packed import PackedWeight
from modeling.layers import CausalLM, Norm
from modeling.layers.model import is_classifier
from modeling.layers.ngram import NGramEmbedding
from modeling.layers.weights import FixedParameter, HostParameter
from modeling.loading.heads import make_classifier

RANDOM_ROWS = 1 << 14


def build_empty(model_class: Callable[[Any], CausalLM], config: Any, origin: str) -> CausalLM:
    """The model on the meta device."""
    try:
        with init_empty_weights(include_buffers=True):  # Its other mode allocates first, and unties weights.
            model = model_class(config).eval()
            if is_classifier(config):
                make_classifier(model)
        checks.integer("The context length", model.context_length, least=1)
        checks.integer("The number of layers", len(model.specs), least=1)
        return model
    except (ModelingError, AttributeError, ArithmeticError, LookupError, TypeError, ValueError, RuntimeError) as error:
        raise ModelingError(f"{origin} does not describe a model that can be built: {error}") from error


def _held_dtype(parameter: nn.Parameter, dtype: torch.dtype) -> torch.dtype:
    if isinstance(parameter, NarrowWeight):
        return parameter.stored.dtype
    fixed = isinstance(parameter, FixedParameter) or not parameter.is_floating_point() or parameter.itemsize == 1
    return parameter.dtype if fixed else dtype


def weight_bytes(model: nn.Module, dtype: torch.dtype, on_host: bool = False) -> int:
    """The bytes of the weights on the device, or of those that stay on the host."""
    return sum(
        p.packed_bytes if isinstance(p, PackedWeight) else p.numel() * _held_dtype(p, dtype).itemsize
        for p in model.parameters()
        if isinstance(p, HostParameter) == on_host
    )


def _like(parameter: nn.Parameter, storage: torch.Tensor) -> nn.Parameter:
    if isinstance(parameter, NarrowWeight):
        return NarrowWeight.of(storage)
    return type(parameter)(storage, requires_grad=False)


def allocate(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Give every parameter unwritten storage. Tied parameters stay tied."""
    allocated: dict[nn.Parameter, nn.Parameter] = {}
    for module in model.modules():
        for name, empty in list(module.named_parameters(recurse=False)):
            if isinstance(empty, PackedWeight):
                scheme = empty.scheme.held_on(device)
                blank = PackedWeight.blank(empty.shape, scheme, empty.order is not None, dtype, device)
                allocated[empty] = nn.Parameter(blank, requires_grad=False)
            elif isinstance(empty, HostParameter):
                allocated[empty] = _like(empty, host_table(empty.shape, _held_dtype(empty, dtype), device))
            elif empty not in allocated:
                storage = torch.empty(empty.shape, dtype=_held_dtype(empty, dtype), device=device)
                allocated[empty] = _like(empty, storage)
            setattr(module, name, allocated[empty])


def untie(model: nn.Module, name: str) -> None:
    """Give the parameter `name` storage of its own, with the same values."""
    path, _, attribute = name.rpartition(".")
    tied = model.get_parameter(name)
    setattr(model.get_submodule(path), attribute, _like(tied, as_held(tied).clone()))


def randomise(model: nn.Module, seed: int = 0) -> None:
    """Weights that keep activations near unit size, for timing and tests. The global generator is left alone."""
    generator = torch.Generator(next(model.parameters()).device).manual_seed(seed)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if not parameter.is_floating_point():
                parameter.zero_()
            elif isinstance(parameter, PackedWeight):
                values = parameter.new_empty(parameter.shape)
                parameter.copy_(values.normal_(0, 0.02, generator=generator))
            elif isinstance(module, Norm) and name == "weight":
                parameter.fill_(1 - module.offset)
            elif isinstance(parameter, HostParameter):  # Drawing all of it would take minutes.
                drawn = torch.empty(RANDOM_ROWS, *parameter.shape[1:], dtype=torch.float32, device=generator.device)
                drawn = drawn.normal_(0, 0.02, generator=generator).cpu().to(parameter.dtype)
                for rows in parameter.split(RANDOM_ROWS):
                    rows.copy_(drawn[: len(rows)])
            else:
                as_held(parameter).normal_(0, 0.02, generator=generator)
        if isinstance(module, NGramEmbedding):
            module.randomise_tables(generator)
