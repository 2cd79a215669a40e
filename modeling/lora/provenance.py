"""What is known of the weights that an adapter was trained on, beyond the name in its config.

`EvaluationCallback` leaves a record with each checkpoint. It holds a few values of every frozen matrix.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from modeling.errors import ModelingError
from modeling.loading.source import Source
from modeling.loading.weight_files import ADAPTER_CONFIG, Stored, find_weight_files, read_weight_file
from modeling.lora.factors import Factors
from modeling.lora.files import AdapterFiles, open_adapter
from modeling.lora.names import role_of, unwrapped, weight_name
from modeling.lora.qlora import recorded_quantisation

PROVENANCE_FILE, VERSION = "modeling_base.json", 1
_ROWS, _COLUMNS = 2, 8
_CLEARLY_SMALLER = 0.75
_ROUNDING = 2**-7
"""The trainer may have held the weights in bfloat16, and rounded them again as it merged."""


class Provenance(NamedTuple):
    base: str | None = None
    """Where the trainer's model was loaded from."""
    quantize: str | None = None
    """How the trainer quantised it."""
    weights: Mapping[str, Any] = {}
    """By name, the `sample` of each frozen matrix. Empty if that is not known."""
    adapter_norm: float | None = None
    """Ties the record to one adapter, since a later training may reuse the folder."""
    rounding: Mapping[str, Any] | None = None
    """For a 4-bit base that `quantize=` cannot hold: bitsandbytes' `quant_type` and `nested`, and the `weights`."""

    def to_json(self) -> dict[str, Any]:
        return {"version": VERSION, **self._asdict()}

    def fits(self, weights: Source, merged: Sequence[AdapterFiles]) -> bool:
        """Whether the samples are those of `weights` with these adapters merged into them."""
        return self.distance(weights, merged) < math.inf

    def distance(self, weights: Source, merged: Sequence[AdapterFiles]) -> float:
        """The summed error of the samples, or infinity if one is beyond rounding."""
        samples, errors = {short_name(name): values for name, values in self.weights.items()}, []
        stages = [(files.config, _by_module(files.tensors)) for files in merged]
        modules_by_weight = [{short_name(f"{module}.weight"): module for module in modules} for _, modules in stages]
        for stored in (stored for file in find_weight_files(weights) for stored in read_weight_file(file)):
            is_matrix = stored.tensor.dim() == 2 and stored.tensor.is_floating_point() and stored.tensor.itemsize > 1
            if (name := short_name(stored.name)) not in samples or not is_matrix:
                continue
            rows = before = stored.tensor[:_ROWS].float()
            for (config, modules), by_weight in zip(stages, modules_by_weight, strict=True):
                if module := by_weight.get(name):
                    rows = _merged_rows(rows, modules[module], config.scale(module))
            expected, seen = rows[:, :_COLUMNS], torch.tensor(samples[name])
            bound = _ROUNDING * (expected.abs() + before[:, :_COLUMNS].abs()) + 1e-7
            if seen.shape != expected.shape or ((seen - expected).abs() > bound).any():
                return math.inf
            errors.append(float((seen - expected).abs().sum()))
        return sum(errors) if errors else math.inf


def short_name(name: str) -> str:
    """A weight's name without the wrappers that differ between a checkpoint and the model that transformers loads."""
    return ".".join(
        part for part in name.split(".") if part not in ("model", "transformer", "language_model", "vision_model")
    )


def sample(matrix: Tensor) -> list[list[float]]:
    return matrix[:_ROWS, :_COLUMNS].float().tolist()


def update_norm(tensors: Iterable[tuple[str, Tensor]]) -> float:
    """The norm of an adapter's lora_B matrices, which is zero before training and changes with every step."""
    ups = (tensor for name, tensor in tensors if (role_of(unwrapped(name)) or ("", ""))[1] == "up")
    return sum(float(tensor.detach().double().square().sum()) for tensor in ups) ** 0.5


def read_provenance(source: Source) -> Provenance:
    """The callback's record, if the folder has one that is its own. Otherwise, what other trainers' files say."""
    if PROVENANCE_FILE not in source:
        return _from_other_trainers(source)
    content = source.json(PROVENANCE_FILE)
    try:
        if content.pop("version") != VERSION:
            raise ValueError("it was written by a later release")
        provenance = Provenance(**content)
        for values in provenance.weights.values():
            torch.tensor(values, dtype=torch.float32)
        if provenance.rounding is not None and provenance.rounding.keys() != {"quant_type", "nested", "weights"}:
            raise ValueError("its rounding is incomplete")
        recorded = float(provenance.adapter_norm or 0)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ModelingError(f"{source.fetch(PROVENANCE_FILE)} cannot be read: {error}.") from error
    if ADAPTER_CONFIG not in source:
        return provenance
    norm = update_norm((stored.name, stored.tensor) for stored in open_adapter(source).tensors)
    return provenance if abs(norm - recorded) <= 1e-4 * norm else Provenance()


def _from_other_trainers(source: Source) -> Provenance:
    """ms-swift and torchtune name the base of full weights too."""
    base = quantize = None
    with suppress(ModelingError):
        if "args.json" in source and "quant_bits" in (arguments := source.json("args.json")):
            base = arguments.get("model_dir") or arguments.get("model")
        elif "original_repo_id.json" in source and ADAPTER_CONFIG not in source:
            base = source.json("original_repo_id.json").get("repo_id")
        quantize = recorded_quantisation(source) if ADAPTER_CONFIG in source else None
    return Provenance(base, quantize)


def continues(later: AdapterFiles, earlier: AdapterFiles) -> bool:
    """Whether it is clear that training went on from the factors of `earlier`, and not from a fresh lora_B of zero.

    A fresh adapter with the same seed and similar data resembles `earlier` too. But Adam moves no value further than
    the sum of its learning rates, so the largest move is smaller from the true start than from the other.
    """
    later_modules, overlap, squares = _by_module(later.tensors), 0.0, 0.0
    from_earlier = from_zero = 0.0
    for module, roles in _by_module(earlier.tensors).items():
        if "up" in roles:
            before, after = roles["up"].float(), later_modules.get(module, {}).get("up")
            if after is None or after.shape != before.shape:
                return False
            overlap += float((before * after).sum())
            squares += float(before.square().sum())
            from_earlier += float((after - before).abs().max())
            from_zero += float(after.abs().max())
    return not squares or (overlap > 0.6 * squares and from_earlier < _CLEARLY_SMALLER * from_zero)


def _by_module(tensors: Iterable[Stored]) -> dict[str, dict[str, Tensor]]:
    """An adapter's tensors by module and role. A whole weight has the role "weight"."""
    modules: dict[str, dict[str, Tensor]] = {}
    for stored in tensors:
        name = unwrapped(stored.name)
        module, role = role_of(name) or (weight_name(name) or "").rpartition(".")[::2]
        is_embedding = "lora_embedding" in name  # Its factors are stored for the transposed weight.
        role = {"down": "up", "up": "down"}[role] if is_embedding else role
        modules.setdefault(module, {})[role] = stored.tensor.T if is_embedding else stored.tensor
    return modules


def _merged_rows(rows: Tensor, roles: Mapping[str, Tensor], scale: float) -> Tensor:
    """The first rows of a weight, after an adapter with these tensors for it has been merged."""
    rows = roles["weight"][:_ROWS].float() if "weight" in roles else rows
    if not {"down", "up"} <= roles.keys() or roles["down"].shape[1:] != rows.shape[1:]:
        return rows
    magnitude = roles["magnitude"][:_ROWS] if "magnitude" in roles else None
    return Factors(None, roles["down"], roles["up"][:_ROWS], scale, magnitude, None).merged(rows)[0]
