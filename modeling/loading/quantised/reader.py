"""Reads weight files so that each quantised weight appears as one tensor, under the name that a plain one has."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from modeling.errors import ModelingError
from modeling.kernels.reference.packed import PackedWeight
from modeling.kernels.reference.rounding import Rounding
from modeling.loading.quantised.declared import Format
from modeling.loading.quantised.layouts import LAYOUTS, METADATA_SUFFIXES, Layout
from modeling.loading.targets import Targets
from modeling.loading.weight_files import Stored, read_weight_file

_QUANTISED_DTYPES = (torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.int8, torch.uint8, torch.int32)
_INPUT_SCALES = (".input_scale", ".input_global_scale", ".activation_scale", "_activation_scale")
_INPUT_ZERO = ".input_zero_point"
_KV_SCALE = re.compile(r"(.*?)(?:\.[qkv]_proj)?\.(q|k|v|kv)_(scale|zero_point)$")
"""Captures the attention module's name. Queries are not part of the KV cache, and its zero points are all 0."""


class QuantisedFiles:
    """A quantised checkpoint's files. Each layer is judged by its own tensors, wherever they lie: some stay plain."""

    def __init__(self, files: Sequence[Path], quant_format: Format, targets: Targets) -> None:
        self._quant_format, self._targets = quant_format, targets
        self._file_of: dict[str, Path] = {}
        self._layouts: dict[str, Layout] = {}
        self._rounds_inputs = bool(quant_format.input_roundings)
        self._calibrated: dict[str, torch.Tensor] = {}
        """The scales and zero points of activations and of the KV cache."""
        self._weights: dict[str, Stored] = {}
        """What `read` has given, as meta tensors, if the format rounds anything besides the weights."""
        for file in files:
            for stored in read_weight_file(file):
                if self._file_of.setdefault(stored.name, file) != file:
                    raise ModelingError(f"{stored.name} is in both {file} and {self._file_of[stored.name]}.")
                if (self._rounds_inputs and stored.name.endswith((*_INPUT_SCALES, _INPUT_ZERO))) or (
                    quant_format.kv_cache and _KV_SCALE.match(stored.name)
                ):
                    self._calibrated[stored.name] = stored.tensor.to(torch.float32, copy=True)
                if stored.tensor.dtype in _QUANTISED_DTYPES and not self._is_left_as_stored(stored):
                    self._find_layout(stored)
        self._aux_tensors = {name for qweight in self._layouts for name in self._aux_tensors_of(qweight).values()}
        self._aux_tensors |= set(self._calibrated)

    def _is_left_as_stored(self, stored: Stored) -> bool:
        """An n-gram table in FP8 is in no layout. To an MTP head it is only one of the weights to drop."""
        if stored.tensor.dtype != torch.float8_e4m3fn or not stored.name.endswith(".weight"):
            return False
        return self._targets.fp8_table(stored) is not None or self._targets.is_dropped(stored.name)

    def _find_layout(self, stored: Stored) -> None:
        if own := self._quant_format.of_weight(stored.name):
            for layout in LAYOUTS[own.layout]:
                if stored.name.endswith(layout.qweight):
                    self._layouts[stored.name] = layout
        elif stored.name.endswith(".weight"):
            raise ModelingError(f"{stored.origin}: {stored.name} is quantised, but quantized_layers does not list it.")

    def _format_of(self, name: str) -> Format:
        own = self._quant_format.of_weight(name)
        assert own
        return own

    def _aux_tensors_of(self, qweight: str) -> dict[str, str]:
        layout = self._layouts[qweight]
        names = {suffix: qweight.removesuffix(layout.qweight) + suffix for suffix in layout.aux_tensors}
        return {suffix: name for suffix, name in names.items() if name in self._file_of}

    def read(self, file: Path, values: bool = True) -> Iterator[Stored]:
        """The weights whose codes lie in `file`. Without `values`, codes and scales are meta tensors."""
        for stored in self._read(file, values):
            if not values and (self._rounds_inputs or self._quant_format.kv_cache):
                self._weights[stored.name] = stored._replace(tensor=stored.tensor.to("meta"))
            yield stored

    def _read(self, file: Path, values: bool) -> Iterator[Stored]:
        opened = functools.cache(lambda path: {stored.name: stored for stored in read_weight_file(path)})

        def fetch(name: str) -> torch.Tensor:
            tensor = opened(self._file_of[name])[name].tensor
            return tensor if values or name.endswith(METADATA_SUFFIXES) else tensor.to("meta")

        for name, stored in opened(file).items():
            if layout := self._layouts.get(name):
                aux_tensors = {suffix: fetch(other) for suffix, other in self._aux_tensors_of(name).items()}
                qweight = fetch(name)
                if self._can_transpose(name, qweight, aux_tensors):
                    qweight, layout = qweight.mT.contiguous(), layout._replace(stored_out_in=True)
                    aux_tensors = {suffix: scales.mT for suffix, scales in aux_tensors.items()}
                try:
                    weight = layout.read(qweight, aux_tensors, self._format_of(name))
                    _refuse_nan(weight)
                except KeyError as error:
                    lacking = name.removesuffix(layout.qweight) + error.args[0]
                    raise ModelingError(f"{file}: the quantised tensor {name} lacks its {lacking}.") from error
                except (ValueError, RuntimeError, IndexError) as error:
                    raise ModelingError(f"{file}: the quantised tensor {name} cannot be read: {error}.") from error
                yield Stored(
                    stored.origin, name.removesuffix(layout.qweight) + layout.weight, weight, layout.stored_out_in
                )
            elif name not in self._aux_tensors and not self._is_filler(stored):
                yield stored

    def _can_transpose(self, name: str, qweight: torch.Tensor, aux_tensors: Mapping[str, torch.Tensor]) -> bool:
        """Whether these are FP8 experts of [experts, in, out] in square blocks, which stay packed once transposed."""
        quant_format = self._format_of(name)
        is_square = quant_format.linears is not None and quant_format.linears.group == quant_format.block_rows
        is_stacked = all(tensor.dim() == 3 for tensor in (qweight, *aux_tensors.values()))
        is_fp8 = qweight.dtype == torch.float8_e4m3fn
        return is_square and is_stacked and is_fp8 and self._targets.is_stored_transposed(name, qweight.shape)

    def input_roundings(self) -> Iterator[tuple[str, Rounding]]:
        """How the inputs of each quantised weight are rounded, by its name in the model. `read` must have seen it."""
        for stored in self._weights.values():
            rounding = self._format_of(stored.name).inputs if isinstance(stored.tensor, PackedWeight) else None
            if rounding and (names := self._targets.translate(stored)):
                if rounding.needs_calibration:
                    rounding = rounding._replace(calibrated=self._input_calibration(stored, rounding))
                yield from ((name, rounding) for name in names)

    def _input_calibration(self, weight: Stored, rounding: Rounding) -> tuple[tuple[float, float], ...]:
        stem = weight.name.removesuffix(".weight")
        name = next((stem + suffix for suffix in _INPUT_SCALES if stem + suffix in self._calibrated), None)
        if name is None:
            raise ModelingError(
                f"{weight.origin}: {weight.name} lacks the scale of its inputs that the config declares."
            )
        scales = self._checked_scales(name, (1, weight.tensor.shape[:-2].numel()))
        scales = scales.double().reciprocal() if name.endswith("global_scale") else scales
        zeros = None if rounding.symmetric else self._calibrated.get(stem + _INPUT_ZERO)
        return tuple((scale, 0.0 if zeros is None else zeros.flatten()[0].item()) for scale in scales.tolist())

    def _checked_scales(self, name: str, counts: Sequence[int | None]) -> torch.Tensor:
        scales = self._calibrated[name].flatten()
        if len(scales) not in counts or not (scales.isfinite() & (scales > 0)).all():
            wanted = " or ".join(map(str, dict.fromkeys(filter(None, counts))))
            raise ModelingError(f"{self._file_of[name]}: {name} must hold {wanted} positive number(s).")
        return scales

    def kv_scales(self) -> Iterator[tuple[str, str, torch.Tensor]]:
        """For each scale of the KV cache: the model's name of a weight in its layer, "k" or "v", and its values."""
        projections: dict[str, Stored] = {}
        for name, stored in self._weights.items():
            if name.endswith(".weight") and stored.tensor.dim() == 2:
                projections[name.rsplit(".", 2)[0]] = stored
        kv_heads = getattr(self._targets.model.config, "num_key_value_heads", None)
        for name in self._calibrated:
            if (match := _KV_SCALE.match(name)) and match[2] != "q" and match[3] == "scale":
                if match[1] not in projections:
                    raise ModelingError(f"{self._file_of[name]}: {name} belongs to no attention layer.")
                for weight in self._targets.translate(projections[match[1]]):
                    yield weight, match[2][0], self._checked_scales(name, (1, kv_heads))

    def _is_filler(self, stored: Stored) -> bool:
        """AutoGPTQ wrote a bias of zeros for layers that have none."""
        if stored.name.removesuffix(".bias") + ".qweight" not in self._layouts or stored.tensor.any():
            return False
        return not any(name in self._targets.by_name for name in self._targets.translate(stored))


def _refuse_nan(weight: PackedWeight) -> None:
    """The kernels would read FP8's NaN as a number."""
    qweight = weight.parts.qweight
    if weight.scheme.quant_type != "e4m3" or qweight.is_meta or not qweight.numel():
        return
    if qweight.max() == 255 or qweight.view(torch.int8).max() == 127:
        raise ValueError("it holds NaN")
