"""Sleep: an engine's large tensors give up their memory, and later get new memory.

Only the storage under a tensor is resized, so every view of it and every reference to it holds afterwards. Addresses
do change, so CUDA graphs must be dropped first.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage, nn

from modeling.attention import Fixed
from modeling.attention.layer import stateful_layers
from modeling.cache.layout import Layout, format_bytes
from modeling.devices import Device
from modeling.errors import ModelingError
from modeling.kernels.reference.packed import stored_parts
from modeling.layers import CausalLM
from modeling.layers.weights import Buffer
from modeling.loading.elastic_pool import ElasticPool
from modeling.loading.targets import Targets


class _Released(NamedTuple):
    storage: UntypedStorage
    size: int
    copy: Tensor | None
    """The content, on the host, if it is kept."""
    zeroed: bool


def kv_cache(model: nn.Module, layout: Layout) -> Iterator[Tensor]:
    """The model's state tensors that may hold anything while no request and no prefix is in them."""
    preserved = {part.name for part in layout.parts if part.on_host or isinstance(part.lifetime, Fixed)}
    for layer in stateful_layers(model):
        yield from (tensor for name, tensor in layer.state.parts.items() if name not in preserved)


def _storages(tensors: Iterable[Tensor]) -> Iterator[UntypedStorage]:
    return (part.untyped_storage() for tensor in tensors for part in stored_parts(tensor))


def _as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


class Memory:
    """What sleep takes from an engine, and whether it is there."""

    def __init__(self, device: Device, scratch: Iterable[Tensor], elastic: ElasticPool | None = None) -> None:
        self.elastic, self._pages = elastic, elastic.pages if elastic else 0
        self._device, self._released, self.asleep = device, list[_Released](), False
        self._scratch = list(scratch)
        """Tensors that may hold anything after a flush. Sleep releases them."""
        self.missing_weights: set[str] = set()
        """The pieces that sleep has dropped, and that no update has written since."""

    def check_awake(self) -> None:
        if self.asleep:
            raise ModelingError("This model is asleep. Call wake() first.")

    def check_ready(self) -> None:
        self.check_awake()
        if missing := self.missing_weights:
            raise ModelingError(
                f"sleep(keep_weights=False) dropped the weights, and update_weights has yet to bring {len(missing)} of "
                f"them, such as {min(missing)}."
            )

    def release(self, model: CausalLM, keep_weights: bool, kept: Iterable[Tensor]) -> None:
        """Release the memory.

        `kept` waits on the host in any case, and so do the model's tables, which no update brings.
        """
        self.asleep = True
        self._release(self._scratch)
        if self.elastic:
            self.elastic.resize(0)
        if not keep_weights:
            weights = dict(model.named_parameters())
            tables = {name for name, weight in weights.items() if isinstance(weight, Buffer)}
            self.missing_weights = set(Targets(model).missing(())) - tables
            self._release((weight for name, weight in weights.items() if name not in tables), zeroed=True)
        self._release([*model.parameters(), *kept], keep=True)
        self._device.release()

    def _release(self, tensors: Iterable[Tensor], keep: bool = False, zeroed: bool = False) -> None:
        """After `restore` they hold what they do now if `keep`, zeros if `zeroed`, and otherwise anything."""
        for storage in _storages(tensors):
            if (size := storage.nbytes()) and storage.resizable():
                copy = self._device.download(_as_bytes(storage))() if keep else None
                self._released.append(_Released(storage, size, copy, zeroed))
                storage.resize_(0)

    @torch.inference_mode(False)
    def restore(self) -> None:
        """Allocate and refill all that was released, or if memory is short, none of it."""
        if not self.asleep:
            return
        try:
            for released in self._released:
                released.storage.resize_(released.size)
            if self.elastic:
                self.elastic.resize(self._pages)
        except torch.OutOfMemoryError as error:
            for released in self._released:
                released.storage.resize_(0)
            size = sum(released.size for released in self._released)
            size += self.elastic.page_bytes * self._pages if self.elastic else 0
            raise ModelingError(
                f"Waking takes {format_bytes(size)}, but {self._device.name} has "
                f"{format_bytes(self._device.free_memory())} free. The model is still asleep."
            ) from error
        for storage, _, copy, zeroed in self._released:
            if copy is not None:
                _as_bytes(storage).copy_(copy, non_blocking=True)
            elif zeroed:
                _as_bytes(storage).zero_()
        self._device.synchronize()
        self._released, self.asleep = [], False
