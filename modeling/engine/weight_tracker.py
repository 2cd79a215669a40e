"""Whether a model's weights are whole, and still those that its cache was computed from."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from modeling.errors import ModelingError
from modeling.kernels.reference.narrow import NarrowWeight, as_held
from modeling.kernels.reference.packed import PackedWeight, stored_parts

_WHOLE_CHECKPOINT = "*"
_SAMPLE_BYTES = 256


@functools.cache
def _with_tracked_data(kind: type[nn.Parameter]) -> type:
    """A subclass whose `.data` shares the parameter's version counter, as torch's own does not."""
    data: Any = Tensor.data
    return type(kind.__name__, (kind,), {"data": property(Tensor.detach, data.__set__), "tracks_data": True})


def _samples(parameter: Tensor) -> Iterator[Tensor]:
    """Views of the first, middle and last bytes of a parameter."""
    for part in stored_parts(parameter):
        if part.numel():
            content = part.detach().as_strided((part.numel(),), (1,)).view(torch.uint8)
            yield from (content[:_SAMPLE_BYTES], content[len(content) // 2 :][:_SAMPLE_BYTES], content[-_SAMPLE_BYTES:])


def _dtypes_and_devices(model: nn.Module) -> dict[str, str]:
    return {name: f"{parameter.dtype} on {parameter.device}" for name, parameter in model.named_parameters()}


class WeightTracker:
    """Notices parameters that were written in place or replaced.

    `changed` and `moved` stay set until their reader clears them, so a renewal that fails is tried again.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model, self._dtypes_and_devices = model, _dtypes_and_devices(model)
        self._tables = [module._parameters for module in model.modules() if module._parameters]
        self._addresses, self._versions = self._addresses_and_versions()
        self.changed = self.moved = False
        self.half_written: set[str] = set()
        """The tensors of updates that were begun and not finished."""
        self._samples: dict[torch.device, list[Tensor]] = {}
        self._fingerprint: list[Tensor] = []
        self.watched_closely = False

    @torch.inference_mode(False)
    def watch_closely(self) -> None:
        """From now on, also notice any write through `.data`, and by a sample those that bypass torch altogether."""
        self._track()
        self._fingerprint, self.watched_closely = self._sampled(), True

    def poll(self) -> None:
        addresses, versions = self._addresses_and_versions()
        self.moved |= addresses != self._addresses
        self.changed |= self.moved or versions != self._versions
        self._addresses, self._versions = addresses, versions
        for name, found in _dtypes_and_devices(self._model).items() if self.moved else ():
            if found != self._dtypes_and_devices.get(name, found):
                raise ModelingError(
                    f"{name} was loaded as {self._dtypes_and_devices[name]}, and is now {found}. The cache and the "
                    "kernels cannot follow: pass dtype= and device= to from_pretrained."
                )
        if self.watched_closely:
            if self.moved:
                self._track()
            fingerprint = self._sampled()
            self.changed |= not all(map(torch.equal, fingerprint, self._fingerprint))
            self._fingerprint = fingerprint

    def overwrite(self, write: Callable[[], None], names: Iterable[str] | None) -> None:
        """Run `write`, which overwrites the tensors with these names, or with None all of them."""
        written = {_WHOLE_CHECKPOINT} if names is None else set(names)
        left = set() if names is None else self.half_written - written
        self.changed, self.half_written = True, self.half_written | written
        try:
            write()
        except BaseException:  # The old values are gone, so the only whole state is the new one.
            write()
            self.half_written = left
            raise
        self.half_written = left

    def _all_parameters(self) -> list[nn.Parameter]:
        return [p for table in self._tables for p in table.values() if p is not None]

    def _track(self) -> None:
        for parameter in self._all_parameters():
            if isinstance(parameter, NarrowWeight):
                parameter.plain_class = _with_tracked_data(nn.Parameter)
            elif not (isinstance(parameter, PackedWeight) or hasattr(parameter, "tracks_data")):
                parameter.__class__ = _with_tracked_data(type(parameter))
        self._samples = {}
        for parameter in self._all_parameters():
            self._samples.setdefault(parameter.device, []).extend(_samples(parameter))

    def _sampled(self) -> list[Tensor]:
        return [torch.cat(samples) for samples in self._samples.values()]

    def _addresses_and_versions(self) -> tuple[list[int], list[int]]:
        parameters = list(map(as_held, self._all_parameters()))
        return [p.data_ptr() for p in parameters], [0 if p.is_inference() else p._version for p in parameters]
