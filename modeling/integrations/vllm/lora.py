"""vLLM's LoRA adapts only its own linear layers, so each of ours is wrapped in one of those, which has no weight."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.integrations.hosted import interface
from modeling.kernels.reference.activation import Activation
from modeling.layers import CausalLM, Head, Linear, Norm
from modeling.layers.linear import NEVER_CALLED, channels
from modeling.layers.weights import Transpose
from modeling.loading.targets import Targets
from modeling.loading.weight_files import Stored

_LINEAR = "vllm.model_executor.layers.linear"


class _Product:
    """The `quant_method` of a vLLM layer, which computes its output."""

    def __init__(self, linear: nn.Module) -> None:
        self._linear = linear

    def apply(self, layer: object, x: Tensor, bias: None = None) -> Tensor:
        return self._linear(x)


def _around(linear: Linear) -> nn.Module:
    options = {"bias": False, "return_bias": False, "disable_tp": True}
    kind, outputs = ("MergedColumnParallel", linear.widths) if linear.widths[1:] else ("Replicated", linear.widths[0])
    with torch.device("meta"):
        layer = interface(f"{_LINEAR}:{kind}Linear", *options)(channels(linear.inputs), outputs, **options)
    del layer.weight
    layer.weight, layer.quant_method = linear.weight.new_empty(0), _Product(linear)  # vLLM reads its device.
    return layer


class _StandIn(nn.Module):
    """Takes the place of `linear` in the model. vLLM wraps its one child, which has the same `name`."""

    def __init__(self, linear: Linear, name: str) -> None:
        super().__init__()
        self.split, self._activate, self._name = linear.split, linear.activate, name
        self._product = linear.__call__
        self.add_module(name, _around(linear))

    def forward(
        self, x: Tensor, norm: Norm | None = None, activation: Activation | None = None, residual: Tensor | None = None
    ) -> Tensor:
        layer, x = getattr(self, self._name), (norm(x) if norm else x).contiguous()
        y = layer(x)
        if x.is_cpu and hasattr(layer, "punica_wrapper"):  # There, vLLM takes "no adapter" for its last adapter.
            plain = layer.punica_wrapper.token_lora_indices[: len(x)] < 0
            if plain.any():
                y[plain] = self._product(x[plain])
        y = y if activation is None else self._activate(y, activation)
        return y if residual is None else y.add_(residual)


class LoRALayers(nn.ModuleList):
    """A stand-in for each linear layer of `model` but the head. vLLM finds this list under the name `path`."""

    def __init__(self, model: CausalLM, path: str) -> None:
        super().__init__()
        self.packed_modules: dict[str, list[str]] = {}
        self._targets, self._places = Targets(model), list[tuple[nn.Module, str, Linear]]()
        self._host_names: dict[str, str] = {}
        """For each of our weights or pieces of one, the module that vLLM takes it for."""
        for full_name, linear in model.named_modules():
            parent, _, name = full_name.rpartition(".")
            if isinstance(linear, Linear) and not isinstance(linear, Head) and name not in NEVER_CALLED:
                segments = list(linear.segments) if linear.widths[1:] else [name]
                if segments[1:]:
                    self.packed_modules[name] = segments
                self._host_names |= {f"{parent}.{part}.weight": f"{path}.{len(self)}.{part}" for part in segments}
                self._places.append((model.get_submodule(parent), name, linear))
                self.append(_StandIn(linear, name))

    def name_mapper(self) -> Any:
        """Without it, vLLM would pass over an adapter's tensors whose names differ from ours before their last part."""
        mapper = interface("vllm.model_executor.models.utils:WeightsMapper", "orig_to_new_regex")
        return mapper(orig_to_new_regex={re.compile(r"^.+(?=\.lora_\w+(\.\w+)?$)"): self._host_name})

    def _host_name(self, module: re.Match[str]) -> str:
        rules = tuple(rule for rule in self._targets.model.weight_rules if not isinstance(rule, Transpose))
        probe = torch.empty(0, 0, device="meta")
        ours = self._targets.translate(Stored("The adapter", f"{module[0]}.weight", probe), rules)
        if not ours:  # A part that text never reaches, such as a vision tower.
            return f"unused.{next(iter(self._host_names.values()))}"
        name, tensor = ours.popitem()
        if ours or tensor is not probe or name not in self._host_names:
            raise ModelingError(f"vLLM's LoRA cannot adapt {module[0]}. Give the adapter's folder as the model.")
        return self._host_names[name]

    @contextmanager
    def applied(self) -> Iterator[None]:
        """For one forward pass, since weights are loaded by the names that they have without it."""
        try:
            for (parent, name, _), stand_in in zip(self._places, self, strict=True):
                setattr(parent, name, stand_in)
            yield
        finally:
            for parent, name, linear in self._places:
                setattr(parent, name, linear)
