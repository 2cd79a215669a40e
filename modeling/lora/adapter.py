"""An adapter in the form that runs: LoRA updates to layers, and parameters that stand in for the base's."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.kernels.reference.lora import LoRAWeights
from modeling.kernels.reference.narrow import as_held
from modeling.kernels.reference.packed import plain
from modeling.layers import CausalLM
from modeling.layers.linear import NEVER_CALLED
from modeling.lora.experts import ExpertFactors, stack_factors
from modeling.lora.factors import Factors
from modeling.lora.layers import is_normed_embedding, takes_unmerged
from modeling.lora.tensors import AdapterTensors, is_embedding, is_stacked

RANK_MULTIPLE = 8
"""Matrix products are far slower on rows that are not aligned to 16 bytes."""


@dataclass(frozen=True)
class Adapter:
    """The base weights are never written, so the base stays exact."""

    tensors: AdapterTensors
    merge: bool
    changes: dict[str, LoRAWeights]
    """The unmerged updates, by module."""
    parameters: dict[str, nn.Parameter]
    experts: dict[str, dict[str, ExpertFactors]]
    """The updates of routed experts, by module and weight."""

    @property
    def derived(self) -> bool:
        """Whether the adapter must be built again when the base weights change."""
        return bool(self.parameters) or any(factors.magnitude is not None for factors in self.tensors.factors)


def merged_bytes(model: CausalLM, tensors: AdapterTensors) -> int:
    return sum(model.get_parameter(name).nbytes for name in {factors.target.parameter for factors in tensors.factors})


@torch.inference_mode(False)
@torch.no_grad()
def build_adapter(model: CausalLM, tensors: AdapterTensors, merge: bool) -> Adapter:
    replaced = _replacements(model, tensors)

    def current(name: str) -> Tensor:
        return replaced[name] if name in replaced else model.get_parameter(name)

    by_parameter: dict[str, list[Factors]] = {}
    for factors in tensors.factors:
        by_parameter.setdefault(factors.target.parameter, []).append(factors)
    changes, experts = {}, dict[str, dict[str, ExpertFactors]]()
    for name, group in by_parameter.items():
        path, _, attribute = name.rpartition(".")
        module, transposed = model.get_submodule(path), is_embedding(model, name)
        called = attribute == "weight" and takes_unmerged(module) and not path.endswith(NEVER_CALLED)
        biased = any(factors.bias is not None for factors in group)
        if biased and not called:
            raise ModelingError(f"lora_bias on {path} is not implemented.")
        if called and (biased or not merge or is_normed_embedding(module)):
            bias = None if getattr(module, "bias", None) is None else current(f"{path}.bias")
            changes[path] = _pack(plain(current(name)).T if transposed else current(name), bias, group)
        elif is_stacked(model, name) and not merge and all(factors.magnitude is None for factors in group):
            experts.setdefault(path, {})[attribute] = stack_factors(current(name), group)
        else:
            replaced[name] = merged = plain(current(name)).clone()
            for factors in group:
                part = merged.T if transposed else merged[factors.target.where]
                part.copy_(factors.merged(part)[0])
    parameters = {name: nn.Parameter(tensor, requires_grad=False) for name, tensor in replaced.items()}
    return Adapter(tensors, merge, changes, parameters, experts)


def _replacements(model: CausalLM, tensors: AdapterTensors) -> dict[str, Tensor]:
    replaced: dict[str, Tensor] = {}
    for target, tensor in tensors.replaced:
        if not target.where:
            replaced[target.parameter] = tensor
            continue
        if target.parameter not in replaced:
            replaced[target.parameter] = plain(model.get_parameter(target.parameter)).clone()
        replaced[target.parameter][target.where] = tensor
    replaced |= {name: replaced[other] for name, other in tensors.tied_to.items() if other in replaced}
    for name, rows, values in tensors.tokens:
        replaced[name] = plain(replaced[name] if name in replaced else model.get_parameter(name)).clone()
        replaced[name][rows] = values.to(replaced[name].dtype)
    trained = {name for name, _, _ in tensors.tokens}
    return replaced | {
        name: replaced[other] for name, other in tensors.tied_to.items() if other in trained and name not in trained
    }


def _pack(weight: Tensor, bias: Tensor | None, group: list[Factors]) -> LoRAWeights:
    """One pair of factors for a packed layer: the segments' `down` stacked, and their `up` on a block diagonal."""
    rank = sum(len(factors.down) for factors in group)
    rank += -rank % RANK_MULTIPLE
    down, up = weight.new_zeros(rank, weight.shape[1]), weight.new_zeros(len(weight), rank)
    dora_scale = shift = None
    if any(factors.magnitude is not None or factors.bias is not None for factors in group):
        dora_scale, shift = (weight.new_full((len(weight),), value, dtype=torch.float32) for value in (1, 0))
    start = 0
    for factors in group:
        rows, end = factors.target.where, start + len(factors.down)
        down[start:end], up[rows][:, start:end] = factors.down, factors.up.float() * factors.scale
        if dora_scale is not None and factors.magnitude is not None:
            dora_scale[rows] = factors.merged(as_held(weight)[rows])[1]  # type: ignore[assignment]
        if shift is not None and factors.bias is not None:
            shift[rows] = factors.bias.float() * factors.scale
        start = end
    if dora_scale is not None and shift is not None and bias is not None:
        shift += (
            1 - dora_scale
        ) * bias  # DoRA rescales the weight, but not the bias that is already in the base's output.
    return LoRAWeights(down, up, dora_scale, shift)
