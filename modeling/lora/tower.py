"""The part of an adapter that reaches the vision tower or the projector, which are transformers' own modules."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.loading.vision.tower import Tower
from modeling.loading.weight_files import Stored
from modeling.lora.config import AdapterConfig
from modeling.lora.factors import Factors
from modeling.lora.names import role_of, unwrapped, weight_name

_HOOK_KEY = -1
"""torch numbers hooks from 0. With a key that is known beforehand, a hook can be removed whenever Ctrl-C came."""


@dataclass
class TowerAdapter:
    """The tensors wait on the host, so that text-only use costs the device nothing."""

    factors: dict[str, Factors] = field(default_factory=dict)
    """By module."""
    replaced: dict[str, Tensor] = field(default_factory=dict)

    def apply(self, network: nn.Module, undo: list[Callable[[], object]]) -> None:
        """Plain LoRA on a linear layer stays unmerged. All else stands in for the weights.

        Before each change, `undo` gets a function that reverts it, and that may be called more than once.
        """

        def swap(name: str, value: Tensor) -> None:
            path, _, attribute = name.rpartition(".")
            parameter = getattr(network.get_submodule(path), attribute)
            undo.append(partial(setattr, parameter, "data", parameter.data))
            parameter.data = value.to(parameter)

        for name, value in self.replaced.items():
            swap(name, value)
        for path, stored in self.factors.items():
            module: Any = network.get_submodule(path)
            factors = stored.to(module.weight.device)
            if isinstance(module, nn.Linear) and factors.magnitude is None:
                undo.append(partial(module._forward_hooks.pop, _HOOK_KEY, None))
                module._forward_hooks[_HOOK_KEY] = partial(_add_update, factors)
            else:
                swap(f"{path}.weight", _merged(module, module.weight, factors))

    def merged(self, tower: Tower) -> dict[str, Stored]:
        """The weights that it changes, as `Tower.write` takes them."""
        weights, changed = tower.weights() | self.replaced, dict(self.replaced)
        for path, factors in self.factors.items():
            weight, module = weights[f"{path}.weight"], tower.network.get_submodule(path)
            changed[f"{path}.weight"] = _merged(module, weight, factors.to(weight.device))
        return {name: Stored("An adapter", name, tensor) for name, tensor in changed.items()}


def _add_update(factors: Factors, module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    update = F.linear(F.linear(inputs[0].to(factors.down.dtype), factors.down), factors.up, factors.bias)
    return (output + update * factors.scale).to(output.dtype)


def _as_matrix(module: nn.Module, weight: Tensor) -> Tensor:
    """A module's weight as [out, in]."""
    return weight.T if isinstance(module, nn.Embedding) else weight.flatten(1)


def _merged(module: nn.Module, weight: Tensor, factors: Factors) -> Tensor:
    merged, _ = factors.merged(_as_matrix(module, weight))
    return merged.T if isinstance(module, nn.Embedding) else merged.view(weight.shape)


def split_off_tower(
    tower: Tower | None, config: AdapterConfig, tensors: list[Stored]
) -> tuple[TowerAdapter | None, list[Stored]]:
    """The tower's part of an adapter, checked, if it has one; and the other tensors."""
    modules, whole, text_tensors = dict[str, dict[str, Stored]](), [], []
    for stored in tensors:
        if tower is None or tower.name_of(name := unwrapped(stored.name)) is None:
            text_tensors.append(stored)
            continue
        if not stored.tensor.isfinite().all():
            raise ModelingError(f"{stored.origin}: the tensor {stored.name} holds NaN or infinity.")
        stored = stored._replace(tensor=stored.tensor.to("cpu", copy=True))
        if adapted := role_of(name):
            modules.setdefault(adapted[0], {})[adapted[1]] = stored
        elif weight := weight_name(name):
            whole.append(stored._replace(name=weight))
    if tower is None or not (modules or whole):
        return None, text_tensors
    adapter = TowerAdapter(replaced={name: stored.tensor for name, stored in tower.check(whole, whole=False).items()})
    for module, roles in modules.items():
        adapter.factors[str(tower.name_of(module))] = _factors(tower, config, module, roles)
    _check_complete(tower, config, list(modules))
    return adapter, text_tensors


def _factors(tower: Tower, config: AdapterConfig, name: str, roles: dict[str, Stored]) -> Factors:
    any_tensor, module = next(iter(roles.values())), dict(tower.network.named_modules()).get(tower.name_of(name))
    if not isinstance(module, nn.Linear | nn.Embedding | nn.Conv2d | nn.Conv3d):
        raise ModelingError(
            f"{any_tensor.origin}: {any_tensor.name} has no place in the vision tower. Is it for another base?"
        )
    if config.lora_bias and (config.dora or not isinstance(module, nn.Linear)):
        raise ModelingError(f"lora_bias on {name} is not implemented.")
    (outputs, inputs), rank = _as_matrix(module, module.weight).shape, config.rank(name)
    shapes: dict[str, tuple[int, ...]] = {"down": (rank, inputs), "up": (outputs, rank)}
    shapes |= {role: (outputs,) for role, used in (("magnitude", config.dora), ("bias", config.lora_bias)) if used}
    tensors = {role: held.tensor for role, held in roles.items()}
    tensors = {role: held.flatten(int(role in ("down", "up") and held.dim() > 1)) for role, held in tensors.items()}
    if (stored := {role: tuple(held.shape) for role, held in tensors.items()}) != shapes:
        raise ModelingError(
            f"{any_tensor.origin}: the tensors of {name} are {stored}, but the config asks for {shapes}."
        )
    return Factors(
        None, tensors["down"], tensors["up"], config.scale(name), tensors.get("magnitude"), tensors.get("bias")
    )


def _check_complete(tower: Tower, config: AdapterConfig, modules: list[str]) -> None:
    """Look for what the config calls for and the file lacks, in the other layers of the tower."""
    paths = dict(tower.network.named_modules())
    patterns = {re.sub(r"\.\d+\.", ".{}.", module, count=1) for module in modules}
    for pattern in sorted(pattern for pattern in patterns if "{}" in pattern):
        for layer in range(len(paths[str(tower.name_of(pattern.partition(".{}")[0]))])):
            module = pattern.format(layer)
            if module not in modules and tower.name_of(module) in paths and config.targets(module):
                raise ModelingError(f"{config.origin} targets {module}, but the adapter holds no tensors for it.")
