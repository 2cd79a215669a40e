"""New values for the weights of a loaded model, written in place once all of them are known to fit."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from modeling.devices import Device
from modeling.errors import ModelingError
from modeling.kernels.reference.narrow import as_held, make_room
from modeling.layers import CausalLM
from modeling.layers.model import is_classifier
from modeling.layers.vision import Vision
from modeling.loading.checkpoint import Checkpoint
from modeling.loading.config import for_transformers, parse_config
from modeling.loading.quantised.formats import format_of
from modeling.loading.source import Source
from modeling.loading.targets import Targets
from modeling.loading.transfer import to_device
from modeling.loading.vision.tower import Tower
from modeling.loading.weight_files import Stored, find_weight_files, from_mapping, is_adapter, read_weight_file
from modeling.loading.weights import build_empty, untie

STAGED_SHARE = 0.8
"""The most of the free memory that the new values take while they are checked."""
_NOT_ARITHMETIC = (
    *("dtype", "use_cache", "architectures", "transformers_version", "auto_map", "initializer_range"),
    *("_name_or_path", "_token_id", "dropout", "pdrop", "_loss_coef", "output_router_logits"),
)
"""The endings of config keys that may differ between a model and its fine-tune."""


def _tower_config(vision: Vision) -> dict[str, Any]:
    """The keys around the language model's, and the tower's."""
    whole = vision.config.to_dict()
    tower = {f"vision_config.{key}": value for key, value in (whole.pop("vision_config") or {}).items()}
    return tower | {key: whole[key] for key in whole if key.startswith(("vision_feature", "projector", "scale_factor"))}


def _check_same_config(model: CausalLM, source: Source) -> None:
    origin = str(source.fetch("config.json"))
    model_class, config = parse_config(source.json("config.json"), origin, model.implementation)
    if format_of(config):
        raise ModelingError(f"{source} is quantised, and update_weights takes plain weights. Use from_pretrained.")
    if is_classifier(config) != is_classifier(model.config):
        raise ModelingError(f"Of {source} and this model, only one is a classifier. Load it with from_pretrained.")
    current = model.config.to_dict()
    incoming = build_empty(model_class, config, origin).config.to_dict()
    if model.vision and "vision_config" in source.json("config.json"):
        other = Vision(for_transformers(source.json("config.json")), origin)
        current, incoming = current | _tower_config(model.vision), incoming | _tower_config(other)
    for key in sorted(current.keys() & incoming.keys()):
        if current[key] != incoming[key] and not key.endswith((*_NOT_ARITHMETIC, "vision_config")):
            raise ModelingError(
                f"{origin} has {key}={incoming[key]!r:.80}, but this model has {current[key]!r:.80}. "
                "Load it with from_pretrained."
            )


def _check_values(stored: Stored, tensor: Tensor, model_dtype: torch.dtype) -> None:
    if (
        model_dtype.is_floating_point
        and tensor.numel()
        and not torch.stack(tensor.aminmax()).to(model_dtype).isfinite().all()
    ):
        raise ModelingError(
            f"{stored.origin}: the tensor {stored.name} holds values that are not finite in {model_dtype}."
        )


class Update:
    """An update of the weights. Making one checks names, shapes, dtypes and values; only `apply` writes."""

    def __init__(
        self, model: CausalLM, weights: Source | Mapping[str, Any], device: Device, tower: Tower | None = None
    ) -> None:
        self._model, self._device, self._targets = model, device, Targets(model)
        self._staged: list[Stored] = []
        self._write_tower: Callable[[], None] = lambda: None
        if quant_format := format_of(model.config):
            raise ModelingError(
                f"update_weights is not implemented for a checkpoint quantised as {quant_format.layout}. "
                "Load a plain one with quantize=, which rounds each update as it arrives."
            )
        self._read: Callable[[], Iterable[Stored]]
        # Pairs of parameters that the config ties and this model holds apart. A folder stores only the first.
        self._retied: dict[str, str] = {}
        if isinstance(weights, Mapping):
            tensors = from_mapping(weights, "The mapping")
            if not tensors:
                raise ModelingError("update_weights was given no tensors.")
            if any(".lora_" in stored.name for stored in tensors):
                raise ModelingError("The mapping holds an adapter's tensors. Pass it to load_adapter, with config=.")
            self._read = lambda: tensors
        else:
            if is_adapter(weights):
                raise ModelingError(f"{weights} holds an adapter. Pass it to load_adapter.")
            files = find_weight_files(weights)
            described = build_empty(type(model), model.config, str(weights))
            if "config.json" in weights:
                _check_same_config(model, weights)
            Checkpoint(described, files, str(weights))
            self._retied = Targets(described).tied_to
            self._read = lambda: (stored for file in files for stored in read_weight_file(file))

        if tower and not (tower.loaded or isinstance(weights, Mapping)):
            self._write_tower = partial(tower.follow, files)
        elif tower:
            tower_weights = tower.check(self._read(), whole=not isinstance(weights, Mapping))
            for stored in (
                stored for stored in tower_weights.values() if stored.tensor.dim()
            ):  # A bound may be infinite.
                _check_values(stored, stored.tensor, tower.dtype)
            self._write_tower = partial(tower.write, tower_weights)
        self._filled = self._targets.check(self._read())
        self.unused = [name for name in self._targets.unused if not (tower and tower.name_of(name))]
        self.untouched = set(self._targets.missing(self._filled) if isinstance(weights, Mapping) else ())
        """The pieces that it does not write."""
        self._stage()
        tied = {name: torch.empty(0) for pair in self._targets.tied_to.items() for name in pair}
        for stored in self._staged or self._read():
            for name, tensor in self._targets.place(stored):
                _check_values(stored, tensor, model.get_parameter(self._targets.by_name[name].parameter).dtype)
                if name in tied:
                    tied[name] = tensor
        self._untied = [
            second
            for second, first in self._targets.tied_to.items()
            if {first, second} <= self._filled.keys() and not torch.equal(tied[first], tied[second])
        ]

    @torch.inference_mode(False)
    def _stage(self) -> None:
        """Where the device has room for a second copy, values travel once, and are checked there."""
        tensors = list(self._read()) if self._device.type != "cpu" else []
        values = [stored.tensor for stored in tensors]
        on_host = values and all(value.is_cpu and type(value) is Tensor for value in values)
        if on_host and sum(value.nbytes for value in values) < STAGED_SHARE * self._device.free_memory():
            copies = to_device(values, self._device.torch)
            self._staged = [stored._replace(tensor=copy) for stored, copy in zip(tensors, copies, strict=True)]

    @torch.inference_mode(False)
    @torch.no_grad()
    def apply(self) -> None:
        model = self._model
        self._write_tower()
        for name in self._untied:
            untie(model, name)
        self._write_values()
        for second, first in self._retied.items():
            for name, other in ((second, first), (first, second)):
                if name not in self._filled:
                    self._write(name, as_held(model.get_parameter(other)))
        if self._staged:
            self._staged = []
            self._device.free_memory()  # Which hands back what torch has cached.

    def _write_values(self) -> None:
        for stored in self._staged or self._read():
            for name, tensor in self._targets.place(stored):
                self._write(name, tensor)

    def _write(self, name: str, values: Tensor) -> None:
        target = self._targets.by_name[name]
        make_room(self._model.get_parameter(target.parameter), values)
        target.held(self._model).copy_(values)
