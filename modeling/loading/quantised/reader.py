"""Reads weight files so that each quantised weight appears as one tensor, under the name that a plain one has."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from modeling.errors import ModelingError
from modeling.kernels.reference.packed import PackedWeight
from modeling.loading.quantised.declared import UNUSED_SCALES, Format
from modeling.loading.quantised.layouts import DESCRIPTIVE, LAYOUTS, Layout
from modeling.loading.targets import Targets
from modeling.loading.weight_files import Stored, read_weight_file

_CODES = (torch.float8_e4m3fn, torch.float4_e2m1fn_x2, torch.int8, torch.uint8, torch.int32)


class QuantisedFiles:
    """A quantised checkpoint's files. Each layer is judged by its own tensors, wherever they lie: some stay plain."""

    def __init__(self, files: Sequence[Path], form: Format, targets: Targets) -> None:
        self._form, self._targets = form, targets
        self._file_of: dict[str, Path] = {}
        self._layouts: dict[str, Layout] = {}
        for file in files:
            for stored in read_weight_file(file):
                if self._file_of.setdefault(stored.name, file) != file:
                    raise ModelingError(f"{stored.name} is in both {file} and {self._file_of[stored.name]}.")
                for layout in LAYOUTS[form.layout]:
                    if stored.name.endswith(layout.codes) and stored.tensor.dtype in _CODES:
                        self._layouts[stored.name] = layout
        self._companions = {name for codes in self._layouts for name in self._companions_of(codes).values()}
        unused = tuple(ending for name in form.unused_scales for ending in UNUSED_SCALES[name])
        self._companions |= {name for name in self._file_of if name.endswith(unused)}

    def _companions_of(self, codes: str) -> dict[str, str]:
        layout = self._layouts[codes]
        names = {ending: codes.removesuffix(layout.codes) + ending for ending in layout.companions}
        return {ending: name for ending, name in names.items() if name in self._file_of}

    def read(self, file: Path, values: bool = True) -> Iterator[Stored]:
        """The weights whose codes lie in `file`. Without `values`, codes and scales are meta tensors."""
        opened = functools.cache(lambda path: {stored.name: stored for stored in read_weight_file(path)})

        def fetch(name: str) -> torch.Tensor:
            tensor = opened(self._file_of[name])[name].tensor
            return tensor if values or name.endswith(DESCRIPTIVE) else tensor.to("meta")

        for name, stored in opened(file).items():
            if layout := self._layouts.get(name):
                companions = {ending: fetch(other) for ending, other in self._companions_of(name).items()}
                try:
                    weight = layout.read(fetch(name), companions, self._form)
                    _refuse_nan(weight)
                except KeyError as error:
                    lacking = name.removesuffix(layout.codes) + error.args[0]
                    raise ModelingError(f"{file}: the quantised tensor {name} lacks its {lacking}.") from error
                except (ValueError, RuntimeError, IndexError) as error:
                    raise ModelingError(f"{file}: the quantised tensor {name} cannot be read: {error}.") from error
                yield Stored(stored.origin, name.removesuffix(layout.codes) + layout.weight, weight, layout.upright)
            elif name not in self._companions and not self._is_filler(stored):
                yield stored

    def _is_filler(self, stored: Stored) -> bool:
        """AutoGPTQ wrote a bias of zeros for layers that have none."""
        if stored.name.removesuffix(".bias") + ".qweight" not in self._layouts or stored.tensor.any():
            return False
        return not any(name in self._targets.by_name for name in self._targets.translate(stored))


def _refuse_nan(weight: PackedWeight) -> None:
    """The kernels would read FP8's NaN as a number."""
    codes = weight.parts.codes
    if weight.scheme.code != "e4m3" or codes.is_meta or not codes.numel():
        return
    if codes.max() == 255 or codes.view(torch.int8).max() == 127:
        raise ValueError("it holds NaN")
