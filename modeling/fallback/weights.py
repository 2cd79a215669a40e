"""Prepares a transformers model for the loader, and turns transformers' table of checkpoint names into weight rules."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key
from transformers.pytorch_utils import Conv1D

from modeling.errors import ModelingError
from modeling.fallback import sides
from modeling.layers.weights import Buffer, Drop, FixedParameter, Piece, Rename, Rule, Rules, Transpose

_STACKS = (
    [("MergeModulelist", 0)],
    [("MergeModulelist", 0), ("Concatenate", 1)],
    [("ErnieFuseAndSplitTextVisionExperts", None)],
)
"""How experts that are stored one by one become a stack: alone, as gate and up side by side, or in several stacks."""
_JOINS = ([("Concatenate", 0)], [("Concatenate", 1)])
"""How a few tensors become one."""
_SPLITS = ([("Chunk", 0)], [("Split", 0)])
"""How a fused projection becomes its parts."""


def _operations(converter: Any) -> list[tuple[str, int | None]]:
    return [(type(operation).__name__, getattr(operation, "dim", None)) for operation in converter.operations]


def _only_transposes(converter: Any) -> bool:
    first = converter.operations[0]
    return (
        _operations(converter) == [("Transpose", None)] and {first.dim0, first.dim1} == {0, 1} and not first.check_dims
    )


class Names:
    """transformers' table of stored names. A tensor that needs another conversion than ours finds no place."""

    def __init__(self, network: Any) -> None:
        table = get_model_conversion_mapping(network)
        self.renamings = [entry for entry in table if isinstance(entry, WeightRenaming)]
        converters = [entry for entry in table if isinstance(entry, WeightConverter)]
        self.stacks = [entry for entry in converters if _operations(entry) in _STACKS]
        self.joins = [entry for entry in converters if _operations(entry) in _JOINS]
        self.splits = [entry for entry in converters if _operations(entry) in _SPLITS and entry.target_patterns[1:]]
        self.transposes = [entry for entry in converters if _only_transposes(entry)]
        self.converters, self.config = converters, network.config
        self.prefix = network.base_model_prefix
        self.held = {name: tensor.shape for name, tensor in network.state_dict().items()}
        self.float32 = tuple(network._keep_in_fp32_modules_strict or ())
        self.spare = list(network._keys_to_ignore_on_load_unexpected or ())

    def find(self, name: str, converters: list[Any]) -> tuple[str, str | None]:
        return rename_source_key(name, self.renamings, converters, self.prefix, self.held)

    def cuts(self, join: Any, size: int) -> list[slice]:
        """The stretches that each come from one tensor: equal parts, and Molmo's added tokens apart."""
        edges = {part.start for part in _parts(size, len(join.source_patterns))} | {size}
        if "embed" in join.target_patterns[0]:
            edges.add(min(self.config.get_text_config().vocab_size, size))
        return [slice(*pair) for pair in pairwise(sorted(edges))]

    def within(self, stored: str, paths: Sequence[str]) -> str | None:
        """The network's name for a stored tensor or module, if it lies under one of `paths`."""
        renamed = self.find(f"{stored}.", [])[0].removesuffix(".")
        spellings = (
            self.find(stored, [])[0],
            self.find(stored, self.converters)[0],
            renamed,
            f"{self.prefix}.{renamed}",
        )
        return next((name for name in spellings if sides.is_within(name, paths)), None)

    def convert(self, stored: str, tensor: Tensor) -> Mapping[str, Tensor]:
        """What transformers makes of a stored tensor, where that takes no other tensor."""
        name, matched = self.find(stored, self.converters)
        converter = next((entry for entry in self.converters if matched in entry.source_patterns), None)
        if converter is None or name not in self.held or converter.source_patterns[1:] or "*" in str(matched):
            spare = name not in self.held and any(re.search(pattern, name) for pattern in self.spare)
            return {} if spare else {self.find(stored, [])[0]: tensor}
        sources, targets = converter.source_patterns, converter.target_patterns
        tensors = {sources[0]: [tensor]}
        for operation in converter.operations:
            tensors = operation.convert(
                tensors,
                source_patterns=sources,
                target_patterns=targets,
                full_layer_name=name,
                model=self,
                config=self.config,
            )
        return {name.replace(targets[0], target): torch.as_tensor(value) for target, value in tensors.items()}

    def get_parameter(self, name: str) -> Tensor:
        """transformers' conversions ask their model for shapes."""
        return torch.empty(self.held[name], device="meta")


@dataclass(frozen=True)
class _NotText(Drop):
    names: Names
    tower: tuple[str, ...]

    def matches(self, name: str) -> bool:
        return bool(self.tower and self.names.within(name, self.tower))


@dataclass(frozen=True)
class _Split(Rule):
    names: Names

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
    names: Names

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        for converter in self.names.transposes:
            new, matched = self.names.find(name, [converter])
            if matched and tensor.dim() > 1 and self.names.find(name, [])[0] not in self.names.held:
                return {new: tensor.transpose(0, 1)}
        return {name: tensor}


@dataclass(frozen=True)
class _Renaming(Rename):
    names: Names

    def apply(self, name: str, tensor: Tensor, config: Any) -> Mapping[str, Tensor]:
        new, matched = self.names.find(name, self.names.stacks)
        if matched and new in self.names.held:
            stack = next(stack for stack in self.names.stacks if matched in stack.source_patterns)
            part = stack.source_patterns.index(matched)
            which, expert = divmod(int(re.findall(r"\.(\d+)(?=\.)", name)[-1]), self.names.held[new][0])
            if which < len(targets := stack.target_patterns):
                return {f"{new.replace(targets[0], targets[which])}.{expert}.{part}": tensor}
            return {name: tensor}
        if new in self.names.held:
            return {new: tensor}
        joined, matched = self.names.find(name, self.names.joins)
        if matched and joined in self.names.held:
            join = next(join for join in self.names.joins if matched in join.source_patterns)
            axis, part = join.operations[0].dim, join.source_patterns.index(matched)
            size, length = self.names.held[joined][axis], tensor.shape[axis]
            first = size - length if matched == join.source_patterns[-1] else part * length
            return {
                f"{joined}.{cut.start}": tensor.narrow(axis, cut.start - first, cut.stop - cut.start)
                for cut in self.names.cuts(join, size)
                if first <= cut.start < first + length
            }
        ignored = any(re.search(pattern, spelling) for pattern in self.names.spare for spelling in (name, new))
        return {} if ignored and name not in self.names.held else {name: tensor}


def _parts(size: int, count: int) -> list[slice]:
    return [slice(part * size // count, (part + 1) * size // count) for part in range(count)]


def _places(full_name: str, weight: Tensor, names: Names) -> dict[str, tuple[int | slice, ...]]:
    """Where in `weight` each tensor goes that a checkpoint may store in its place, by the end of that piece's name."""
    for stack in names.stacks:
        if weight.dim() == 3 and full_name.endswith(tuple(stack.target_patterns)):
            parts = list(enumerate(_parts(weight.shape[1], len(stack.source_patterns))))
            return {f"{expert}.{part}": (expert, rows) for expert in range(len(weight)) for part, rows in parts}
    for join in names.joins:
        if full_name.endswith(join.target_patterns[0]):
            axis = join.operations[0].dim
            return {str(cut.start): (*[slice(None)] * axis, cut) for cut in names.cuts(join, weight.shape[axis])}
    return {}


def _pieces(places: Mapping[str, Mapping[str, tuple[int | slice, ...]]], path: str) -> Iterator[Piece]:
    for name, by_ending in places.items():
        yield from (Piece(f"{path}.{name}.{ending}", name, where) for ending, where in by_ending.items())


def _mark_pieces(network: nn.Module, names: Names) -> None:
    for path, module in network.named_modules():
        weights = module.named_parameters(recurse=False)
        if places := {name: own for name, weight in weights if (own := _places(f"{path}.{name}", weight, names))}:
            module.pieces = partial(_pieces, places)


def _hold_as_parameters(network: Any, names: Names) -> None:
    """`network` was built in 16 bits, so what is float32 in it stays so. Stored buffers load like parameters."""
    replacements = dict[Tensor, nn.Parameter]()
    for name, held in network.state_dict(keep_vars=True).items():
        path, _, attribute = name.rpartition(".")
        dtype = torch.float32 if any(re.search(pattern, name) for pattern in names.float32) else held.dtype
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


def prepare(network: Any, tower: tuple[str, ...]) -> tuple[Rules, Names]:
    """Change `network`, which was built in bfloat16 with no storage, and take its `tower` off."""
    transposes = list(_transposes(network))
    names = Names(network)
    sides.remove_tower(network, tower)
    _hold_as_parameters(network, names)
    _mark_pieces(network, names)
    rules = (_NotText("", names, tower), _Split("", names), _Transposition("", names), _Renaming("", "", names))
    return (*rules, *transposes), names
