"""The CPU's counterpart of CUDA graphs: a step's launches and torch operations, recorded once and then replayed.

On a small model, the Python between two kernels takes as long as they do. A replay skips it.
"""

import sys
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from modeling.kernels.cpu.compiler import recording

T = TypeVar("T")

EAGER_RUNS = 2
"""How often a graph runs eagerly before it is recorded, which takes a few steps' time."""
MAX_BYTES = 64 << 20
"""A recording keeps every tensor of its step. A step with more than this is long enough without one."""
MAX_RECORDINGS = 4
KNOWN_CODE = ("modeling.", "torch.", "contextlib")
"""Other code within a step, such as a user's replacement of a `forward`, may do something else each time."""

_METADATA = {"__get__", "__len__", "__hash__", "dim", "size", "numel", "stride", "storage_offset", "is_contiguous"}
_METADATA |= {"is_floating_point", "element_size"}
_ALLOCATIONS = {"empty", "empty_like", "new_empty"}
_VIEWS = {"__getitem__", "view", "reshape", "flatten", "unflatten", "split", "split_with_sizes", "chunk", "unbind"}
_VIEWS |= {"narrow", "expand", "transpose", "contiguous", "to", "float", "int", "long"}
_UNREPEATABLE = {"nonzero", "unique", "unique_consecutive", "masked_select", "bincount", "repeat_interleave"}
_UNREPEATABLE |= {"resize_", "set_", "squeeze_", "unsqueeze_", "t_", "transpose_", "as_strided_"}
"""Those whose results have shapes that depend on values, and those that change a shape in place."""


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _compute_into(outputs: list[Tensor], compute: Callable[[], Any]) -> None:
    results = compute()
    for output, result in zip(outputs, (results,) if isinstance(results, Tensor) else results, strict=True):
        output.copy_(result)


class _Recorder(TorchFunctionMode):
    """Notes what a step does while it runs. If Python sees a tensor's values, the step cannot be replayed."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[Callable[[], Any]] = []
        self.memory: list[Any] = []
        """All that the kernels know by address."""
        self.repeatable, self._bytes = True, 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(function, *args, **(kwargs or {}))
        name, result = getattr(function, "__name__", ""), call()
        if self.repeatable and name not in _METADATA:
            self.repeatable = _called_by_known_code() and self._note(name, call, result) and self._bytes <= MAX_BYTES
        return result

    def _note(self, name: str, call: partial[Any], result: Any) -> bool:
        inputs, outputs = _tensors((call.args, call.keywords)), _tensors(result)
        if name in _UNREPEATABLE or any(type(x) is not Tensor and not _is_plain_parameter(x) for x in inputs):
            return False
        if name == "data_ptr":
            self.memory.append(inputs[0].untyped_storage())
            return True
        if (name == "where" and len(call.args) == 1) or ("item__" in name and _index_is_read(call.args[1])):
            return False
        if name == "__setitem__":
            self.steps.append(call)
            return True
        if not outputs or len(outputs) != len(tree_leaves(result)):
            return False
        if set(map(_address, outputs)) <= set(map(_address, inputs)):
            self.steps += [] if name in _VIEWS else [call]
            return True
        self._bytes += sum(output.nbytes for output in outputs)
        self.steps += [] if name in _ALLOCATIONS else [partial(_compute_into, outputs, call)]
        return True


def _called_by_known_code() -> bool:
    frame: Any = sys._getframe()
    while frame.f_code is not Graph._record.__code__:
        if not frame.f_globals.get("__name__", "").startswith(KNOWN_CODE):
            return False
        if (frame := frame.f_back) is None:
            return False
    return True


def _is_plain_parameter(tensor: Tensor) -> bool:
    return isinstance(tensor, nn.Parameter) and tensor.__torch_function__ is nn.Parameter.__torch_function__


def _index_is_read(index: Any) -> bool:
    """Whether torch reads an index on the host: a mask, a lone number or a slice's bound."""
    entries = index if isinstance(index, tuple) else (index,)
    bounds = [(entry.start, entry.stop, entry.step) for entry in entries if isinstance(entry, slice)]
    return bool(_tensors(bounds)) or any(x.dtype == torch.bool or not x.dim() for x in _tensors(entries))


class Graph(Generic[T]):
    """Runs `work`, which must meet the conditions of a CUDA graph. Only the latest few graphs keep a recording."""

    def __init__(self, work: Callable[[], T], recorded: "deque[weakref.ref[Graph[Any]]]") -> None:
        self._work, self._recorded = work, recorded
        self._repeatable = True
        self.forget()

    def forget(self) -> None:
        self._recording: tuple[_Recorder, T] | None = None
        self._eager_runs, self._threads = 0, torch.get_num_threads()

    def __call__(self) -> T:
        if self._threads != torch.get_num_threads():
            self.forget()
        if self._recording:
            recorder, result = self._recording
            for step in recorder.steps:
                step()
            return result
        self._eager_runs += 1
        return self._record() if self._repeatable and self._eager_runs > EAGER_RUNS else self._work()

    def _record(self) -> T:
        with (recorder := _Recorder()), recording(recorder.steps):
            result = self._work()
        self._repeatable = recorder.repeatable
        if recorder.repeatable:
            if len(self._recorded) == MAX_RECORDINGS and (oldest := self._recorded.popleft()()):
                oldest.forget()
            self._recorded.append(weakref.ref(self))
            self._recording = recorder, result
        return result
