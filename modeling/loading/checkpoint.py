"""The one loader: it checks a checkpoint against a model with no storage, and later streams the weights in."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch

from modeling.errors import ModelingError
from modeling.kernels.reference.narrow import as_held
from modeling.kernels.reference.packed import PackedWeight
from modeling.layers import CausalLM
from modeling.loading.quantised.formats import format_of
from modeling.loading.quantised.reader import QuantisedFiles
from modeling.loading.targets import Target, Targets
from modeling.loading.transfer import copy_all
from modeling.loading.weight_files import Stored, read_weight_file
from modeling.loading.weights import untie
from modeling.options.loading import DTYPES

_NUMBER = r"(?<=\.)\d+(?=\.)"


def _stored_name(piece: str, filled: Mapping[str, Stored]) -> str:
    """What the checkpoint would call a piece that it lacks, judging by the tensors that it has."""
    for name, stored in filled.items():
        if re.sub(_NUMBER, "", name) == re.sub(_NUMBER, "", piece):
            wanted = dict(enumerate(re.findall(_NUMBER, piece)))
            return "".join(part + wanted.get(i, "") for i, part in enumerate(re.split(_NUMBER, stored.name)))
    prefixes = Counter(stored.name.removesuffix(name) for name, stored in filled.items() if stored.name.endswith(name))
    return piece if piece.startswith("lm_head") or not prefixes else prefixes.most_common(1)[0][0] + piece


class Checkpoint:
    """Weight files that are known, from their headers, to fill `model` exactly.

    If they hold all but the head, and the config names a bare model such as MistralModel, `model` loses its head.
    """

    def __init__(self, model: CausalLM, files: Sequence[Path], origin: str) -> None:
        self.files, self._targets = files, Targets(model)
        if self._targets.host_tables:
            for table in {self._targets.fp8_table(stored) for file in files for stored in read_weight_file(file)}:
                if table:
                    table.hold_in_fp8()
            self._targets = Targets(model)
        quant_format = format_of(model.config)
        self.quantised = quant_format and QuantisedFiles(files, quant_format, self._targets)
        self._filled = self._targets.check(self._headers())
        self.unused = self._targets.unused
        missing = self._targets.missing(self._filled)
        classes = getattr(model.config, "architectures", None) or [""]
        if missing == ["lm_head.weight"] and re.search(r"(?<!LMHead)Model$", str(classes[0])):
            model.remove_lm_head()
        elif missing:
            remainder = f" and {len(missing) - 3} more" if len(missing) > 3 else ""
            names = ", ".join(_stored_name(name, self._filled) for name in missing[:3])
            where = files[0] if len(files) == 1 else origin
            raise ModelingError(f"{where} lacks tensors that the config calls for: {names}{remainder}.")

    def _read(self, file: Path, values: bool = True) -> Iterator[Stored]:
        return self.quantised.read(file, values) if self.quantised else read_weight_file(file)

    def _headers(self) -> Iterator[Stored]:
        for file in self.files:
            yield from (stored._replace(tensor=stored.tensor.to("meta")) for stored in self._read(file, values=False))

    def pieces(self) -> Iterator[tuple[Target, torch.Tensor]]:
        """What `load` will write, as meta tensors."""
        for stored in self._headers():
            yield from ((self._targets.by_name[name], tensor) for name, tensor in self._targets.place(stored))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype in which most values are stored."""
        values: Counter[torch.dtype] = Counter()
        for stored in self._filled.values():
            if not isinstance(stored.tensor, PackedWeight):
                values[stored.tensor.dtype] += stored.tensor.numel()
        return next((dtype for dtype, _ in values.most_common() if dtype in DTYPES.values()), torch.float32)

    def read_shards(self) -> None:
        """Call it once the model is sharded. From then on only this rank's shard is read."""
        self._targets = Targets(self._targets.model)

    def load(self) -> None:
        """Fill the model's allocated parameters, with one file mapped at a time."""
        targets, model = self._targets, self._targets.model
        twice = [name for name, first in targets.tied_to.items() if name in self._filled and first in self._filled]
        for name in twice:
            untie(model, name)
        for file in self.files:
            self._copy(self._read(file))
        for name in twice:
            first = model.get_parameter(targets.tied_to[name])
            if torch.equal(as_held(first), as_held(model.get_parameter(name))):
                path, _, attribute = name.rpartition(".")
                setattr(model.get_submodule(path), attribute, first)

    def _copy(self, tensors: Iterable[Stored]) -> None:
        targets = self._targets

        def pairs(stored: Stored) -> list[tuple[torch.Tensor, torch.Tensor]]:
            return [(targets.by_name[name].held(targets.model), tensor) for name, tensor in targets.place(stored)]

        copy_all(pair for stored in tensors for pair in pairs(stored))
