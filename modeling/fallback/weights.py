"""Prepares a transformers model for the loader, and turns transformers' table of checkpoint names into weight rules."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from modeling.errors import ModelingError
from modeling.layers.weights import Buffer, FixedParameter, Piece, Rename, Rule, Rules, Transpose

_STACKS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])
"""How experts that are stored one by one become a stack: alone, or as gate and up side by side."""
_SPLITS = ([("Chunk", 0)], [("Split", 0)])
"""How a fused projection becomes its parts."""


def _operations(converter: Any) -> list[tuple[str, int | None]]:
    return [(type(operation).__name__, getattr(operation, "dim", None)) for operation in converter.operations]


def _only_transposes(converter: Any) -> bool:
    first = converter.operations[0]
    return (
        _operations(converter) == [("Transpose", None)] and {first.dim0, first.dim1} == {0, 1} and not first.check_dims
    )


class _Names:
    """transformers' table of stored names. A tensor that needs another conversion than ours finds no place."""

    def __init__(self, network: Any) -> None:
        table = get_model_conversion_mapping(network)
        self.renamings = [entry for entry in table if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in table if isinstance(entry, WeightConverter)]
        self.stacks = [entry for entry in converters if _operations(entry) in _STACKS]
        self.splits = [entry for entry in converters if _operations(entry) in _SPLITS and entry.target_patterns[1:]]
        self.transposes = [entry for entry in converters if _only_transposes(entry)]
        self.prefix = network.base_model_prefix
        self.held = {name: tensor.shape for name, tensor in network.state_dict().items()}
        self.spare = list(network._keys_to_ignore_on_load_unexpected or ())

    def find(self, name: str, converters: list[Any]) -> tuple[str, str | None]:
        return rename_source_key(name, self.renamings, converters, self.prefix, self.held)


@dataclass(frozen=True)
class _Split(Rule):
    names: _Names

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        for converter in self.names.splits:
            (first, matched), endings = self.names.find(name, [converter]), converter.target_patterns
            parts = [first.replace(endings[0], ending) for ending in endings]
            if matched and all(part in self.names.held for part in parts):
                rows = [self.names.held[part][0] for part in parts]
                if len(tensor) != sum(rows):
                    raise ModelingError(
                        f"The tensor {name} has {len(tensor)} rows, but the config asks for {sum(rows)}."
                    )
                return dict(zip(parts, tensor.split(rows), strict=True))
        return {name: tensor}


@dataclass(frozen=True)
class _Transposition(Rule):
    names: _Names

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        for converter in self.names.transposes:
            new, matched = self.names.find(name, [converter])
            if matched and tensor.dim() > 1 and self.names.find(name, [])[0] not in self.names.held:
                return {new: tensor.transpose(0, 1)}
        return {name: tensor}


@dataclass(frozen=True)
class _Renaming(Rename):
    names: _Names

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        new, matched = self.names.find(name, self.names.stacks)
        if matched and new in self.names.held:
            stack = next(stack for stack in self.names.stacks if matched in stack.source_patterns)
            part = stack.source_patterns.index(matched)
            expert = re.findall(r"\.(\d+)(?=\.)", name)[-1]
            return {f"{new}.{expert}.{part}": tensor}
        if new in self.names.held:
            return {new: tensor}
        ignored = any(re.search(pattern, spelling) for pattern in self.names.spare for spelling in (name, new))
        return {} if ignored and name not in self.names.held else {name: tensor}


def _pieces(stacks: Mapping[str, tuple[int, int, int]], path: str) -> Iterator[Piece]:
    for name, (experts, rows, parts) in stacks.items():
        for expert in range(experts):
            for part in range(parts):
                where = (expert, slice(part * rows // parts, (part + 1) * rows // parts))
                yield Piece(f"{path}.{name}.{expert}.{part}", name, where)


def _mark_stacks(network: nn.Module, names: _Names) -> None:
    for path, module in network.named_modules():
        stacks = {
            name: (len(weight), weight.shape[1], len(converter.source_patterns))
            for name, weight in module.named_parameters(recurse=False)
            for converter in names.stacks
            if weight.dim() == 3 and f"{path}.{name}".endswith(converter.target_patterns[0])
        }
        if stacks:
            module.pieces = partial(_pieces, stacks)


def _hold_as_parameters(network: Any) -> None:
    """`network` was built in 16 bits, so what is float32 in it stays so. Stored buffers load like parameters."""
    float32_patterns = network._keep_in_fp32_modules_strict or ()
    replacements = dict[Tensor, nn.Parameter]()
    for name, held in network.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        dtype = torch.float32 if any(re.search(pattern, name) for pattern in float32_patterns) else held.dtype
        fixed = FixedParameter if isinstance(held, nn.Parameter) else Buffer
        kind = nn.Parameter if dtype == torch.bfloat16 else fixed
        replacements.setdefault(held, kind(torch.empty(held.shape, dtype=dtype, device="meta"), requires_grad=False))
        setattr(network.get_submodule(path), attribute, replacements[held])


def _transposes(network: nn.Module) -> Iterator[Transpose]:
    """GPT-2's Conv1D is a linear layer stored as [in, out]. Adapters need the usual form."""
    for path, module in list(network.named_modules()):
        if isinstance(module, Conv1D):
            network.set_submodule(path, nn.Linear(module.nx, module.nf, device="meta", dtype=module.weight.dtype))
            yield Transpose(rf"^{re.escape(path)}\.weight$")


def prepare(network: Any) -> Rules:
    """Change `network`, which was built in bfloat16 with no storage. Returns its weight rules."""
    transposes = list(_transposes(network))
    names = _Names(network)
    _hold_as_parameters(network)
    _mark_stacks(network, names)
    return (_Split("", names), _Transposition("", names), _Renaming("", "", names), *transposes)
