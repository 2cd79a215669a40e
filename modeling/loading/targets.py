"""Maps each stored tensor to its parameter in a model, and notices whatever does not fit."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.kernels.reference.narrow import NarrowWeight
from modeling.kernels.reference.packed import PackedWeight
from modeling.layers import CausalLM, Drop, Rename, Transpose
from modeling.layers.model import is_classifier
from modeling.layers.ngram import HostTable
from modeling.layers.weights import Packed, Rules
from modeling.loading.quantised.double_quantisation import with_rounded_scales
from modeling.loading.weight_files import Stored
from modeling.parallel.shards import Shard, shards_of

COMMON_RULES = (
    Rename(r"^((module|_orig_mod|pretrained_model)\.)+", ""),
    Rename(r"\._orig_mod\.", "."),
    Drop(r"inv_freq$"),
)
TRAINING_ONLY = re.compile(
    r"(^|\.)(v_head|value_head|reward_head|medusa_heads?|mtp|mtp_layers)\.|^(score|classifier)\."
    r"|(^|\.)(_extra_state|position_ids|masked_bias|cos_cached|sin_cached)$"
)
"""What trainers leave beside a model and text logits never use: other heads, and buffers that are computed anew."""
_PLAIN_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def describe_unused(names: Sequence[str]) -> str:
    """A line for `explain`. Names that differ only in their numbers are listed once."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(re.sub(r"(?<=\.)\d+(?=\.)", "*", name), []).append(name)
    return "unused tensors: " + ", ".join(
        f"{pattern} ({len(group)})" if group[1:] else group[0] for pattern, group in groups.items()
    )


class Target(NamedTuple):
    """A parameter, by its full name, or a piece of one."""

    parameter: str
    where: tuple[int | slice, ...] = ()
    shard: Shard | None = None
    """On one of several ranks: the part of the stored tensor that goes `where`."""

    def view(self, model: nn.Module) -> Tensor:
        return model.get_parameter(self.parameter).data[self.where]

    def held(self, model: nn.Module) -> Tensor:
        """As `view`, but a narrow weight stays so, and gives its 16-bit values."""
        parameter = model.get_parameter(self.parameter)
        return parameter.stored[self.where] if isinstance(parameter, NarrowWeight) else self.view(model)

    def stored_shape(self, model: nn.Module) -> tuple[int, ...]:
        return self.shard.shape if self.shard else tuple(self.held(model).shape)

    def take(self, stored: Tensor) -> Tensor:
        return self.shard.take(stored) if self.shard else stored


class Targets:
    """The names that a model answers to once its weight rules have been applied."""

    def __init__(self, model: CausalLM) -> None:
        self.model = model
        self.by_name: dict[str, Target] = {}
        self.pieces: dict[str, list[str]] = {}
        """The names that together fill each parameter."""
        self.tied_to: dict[str, str] = {}
        """For a parameter that is another one under a second name, the first name."""
        self.unused: list[str] = []
        """The stored tensors that the last `check` found no use for."""
        self.host_tables = {f"{path}.": m for path, m in model.named_modules() if isinstance(m, HostTable)}
        first_names: dict[nn.Parameter, str] = {}
        shards = shards_of(model)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            self.by_name[name] = Target(name, (), shards.get(name))
            if first_names.setdefault(parameter, name) != name:
                self.tied_to[name] = first_names[parameter]
        for path, module in model.named_modules():
            for piece in module.pieces(path) if hasattr(module, "pieces") and isinstance(module, Packed) else ():
                name = f"{path}.{piece.parameter}"
                where, shard = shards[name].piece(piece.where) if name in shards else (piece.where, None)
                self.by_name[piece.name] = Target(name, where, shard)
                if not (shard and shard.empty):
                    self.pieces.setdefault(name, []).append(piece.name)

    def translate(self, stored: Stored, rules: Rules | None = None) -> dict[str, Tensor]:
        """What the model's rules, or `rules` in their place, make of a stored tensor."""
        tensors = {stored.name: stored.tensor}
        for rule in (*COMMON_RULES, *(self.model.weight_rules if rules is None else rules)):
            if stored.stored_out_in and isinstance(rule, Transpose):
                continue
            for name in [name for name in tensors if rule.matches(name)]:
                try:
                    tensors |= rule.apply(name, tensors.pop(name), self.model.config)
                except (RuntimeError, ValueError, IndexError) as error:
                    shape = list(stored.tensor.shape)
                    raise ModelingError(
                        f"{stored.origin}: {stored.name} of shape {shape} does not fit the config: {error}"
                    ) from error
                except (TypeError, AttributeError, re.error) as error:
                    raise ModelingError(f"The weight rule {rule!r} fails on {stored.name}: {error}") from error
        return {name: tensor for name, tensor in tensors.items() if name in self.by_name or not self._is_ignored(name)}

    def _is_ignored(self, name: str) -> bool:
        """A classifier's head is what that model is for, so leaving it out would give results that mean nothing."""
        if name == "lm_head.weight" and is_classifier(self.model.config):
            return True
        classifies = "Classification" in str(getattr(self.model.config, "architectures", None))
        return TRAINING_ONLY.search(name) is not None and not (classifies and name.startswith(("score", "classifier")))

    def _with_rounded_scales(self, stored: Stored) -> Stored:
        """bitsandbytes rounds the scales of a whole matrix together, so this comes before it is split or sharded."""
        if self.is_stored_transposed(stored.name):
            return stored._replace(tensor=with_rounded_scales(stored.tensor.T).T)
        return stored._replace(tensor=with_rounded_scales(stored.tensor))

    def _is_double_quantised(self, name: str) -> bool:
        held = self.model.get_parameter(self.by_name[name].parameter) if name in self.by_name else None
        return isinstance(held, PackedWeight) and held.scheme.double_quantised

    def fp8_table(self, stored: Stored) -> HostTable | None:
        """The table in host memory of which `stored` holds rows in FP8, if it does."""
        if not self.host_tables or stored.tensor.dtype != torch.float8_e4m3fn:
            return None
        names = self.translate(stored._replace(tensor=stored.tensor.to("meta")))
        return next((table for path, table in self.host_tables.items() for n in names if n.startswith(path)), None)

    def is_dropped(self, name: str) -> bool:
        """Whether the model has no use for the stored tensor `name`, as far as its name tells."""
        rules = tuple(rule for rule in self.model.weight_rules if isinstance(rule, Drop | Rename))
        return not self.translate(Stored("", name, torch.empty(0, device="meta")), rules)

    def is_stored_transposed(self, name: str, shape: Sequence[int] = (1, 2, 4)) -> bool:
        """Whether a checkpoint holds the weight `name` as [..., in, out], as for GPT-2 and the experts of gpt-oss.

        Where a family's checkpoints come in both forms, the stored `shape` tells.
        """
        rules = tuple(rule for rule in self.model.weight_rules if isinstance(rule, Drop | Rename | Transpose))
        probe = Stored("", name, torch.empty(shape, device="meta"))
        return any(not tensor.is_contiguous() for tensor in self.translate(probe, rules).values())

    def place(self, stored: Stored) -> Iterator[tuple[str, Tensor]]:
        """The names and values that a stored tensor fills, with shape and dtype checked."""
        where = f"{stored.origin}: the tensor {stored.name}"
        tensors = self.translate(stored)
        if not stored.tensor.is_meta and any(map(self._is_double_quantised, tensors)):
            tensors = self.translate(self._with_rounded_scales(stored))
        for name, tensor in tensors.items():
            if name not in self.by_name:
                raise ModelingError(f"{where} has no place in the model that the config describes.")
            target = self.by_name[name]
            if target.shard and target.shard.empty:
                continue
            expected = target.held(self.model)
            if tensor.shape != (shape := target.shard.shape if target.shard else expected.shape):
                raise ModelingError(f"{where} has shape {list(tensor.shape)}, but the config asks for {list(shape)}.")
            if not _converts(tensor.dtype, dtype := self.model.get_parameter(target.parameter).dtype):
                raise ModelingError(f"{where} is stored as {tensor.dtype}, which cannot stand for {dtype}.")
            yield name, target.take(tensor)

    def check(self, tensors: Iterable[Stored]) -> dict[str, Stored]:
        """The tensor, as a meta tensor, that fills each piece. No piece may be filled twice. Nothing is written."""
        filled: dict[str, Stored] = {}
        self.unused = []
        for stored in tensors:
            stored = stored._replace(tensor=stored.tensor.to("meta"))
            if not (names := [name for name, _ in self.place(stored)]) and not self.translate(stored):
                self.unused.append(stored.name)
            for name in names:
                for piece in self.pieces.get(name, [name]):
                    if duplicate := filled.get(piece):
                        raise ModelingError(
                            f"{stored.name} in {stored.origin} and {duplicate.name} in {duplicate.origin} are the "
                            "same weight."
                        )
                    filled[piece] = stored
        return filled

    def missing(self, filled: Iterable[str]) -> list[str]:
        """The pieces that are still empty. A tied parameter is filled through either of its names."""
        done = {self.tied_to.get(name, name) for name in filled}
        wanted = (piece for name, _ in self.model.named_parameters() for piece in self.pieces.get(name, [name]))
        return [piece for piece in wanted if piece not in done]


def _converts(stored: torch.dtype, model_dtype: torch.dtype) -> bool:
    if model_dtype in _PLAIN_FLOATS:
        return stored in _PLAIN_FLOATS
    return stored == model_dtype or {stored, model_dtype} == {torch.int32, torch.int64}
