"""What a layer keeps between steps, such as its KV cache. A layer declares shapes and lifetimes; pools allocate."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch

from modeling.errors import ModelingError, cannot_pickle


@dataclass(frozen=True)
class EveryToken:
    """One entry for each token. Stored as [pages, page size, *shape], addressed by `ForwardBatch.table`."""


@dataclass(frozen=True)
class BestTokens(EveryToken):
    """An entry for each token, until `Backend.compact` keeps a request's best `budget` and the other pages are freed.

    The kept entries take the slots of the last `budget` positions, so a request's entries always lie at the positions
    from `PageTable.evicted_host` on. All parts in `ForwardBatch.table` must have the same budget.
    """

    budget: int


@dataclass(frozen=True)
class LastTokens:
    """An entry for each token, read only while it is among the last `count`, the query's own included.

    Stored as [window pages, page size, *shape], addressed by `ForwardBatch.window_table`.
    """

    count: int


@dataclass(frozen=True)
class OnePer:
    """One entry for each `tokens` tokens. Stored as [pages, page size / tokens, *shape], in `ForwardBatch.table`."""

    tokens: int


@dataclass(frozen=True)
class PerRequest:
    """One entry for each request. Stored as [rows, *shape], addressed by `ForwardBatch.rows`.

    A new request finds whatever its row last held. A `recurrent` part sums up the tokens so far, so a prefix can be
    reused only where a snapshot of it was taken; any other part is working memory that its backend can rebuild.
    """

    recurrent: bool = True


@dataclass(frozen=True)
class Fixed:
    """One entry for the whole layer, however large the pool. Stored as [*shape], and all zeros at first."""


@dataclass(frozen=True)
class PerImage:
    """An entry for each of an image's `tiles`, which the requests that have the image share.

    Stored as [images * tiles, *shape], addressed by `EncoderBatch.pages`.
    """

    tiles: int


Lifetime: TypeAlias = EveryToken | BestTokens | LastTokens | OnePer | PerRequest | Fixed | PerImage


@dataclass(frozen=True)
class StatePart:
    """One tensor of a layer's state. With no `dtype` it takes that of the cache.

    A part `on_host` lies in the host's memory, pinned so that the device's kernels can reach it. One that is read
    with `int32_offsets` limits the pool, so that it has fewer than 2 ** 31 elements.
    """

    name: str
    shape: tuple[int, ...]
    lifetime: Lifetime = EveryToken()
    dtype: torch.dtype | None = None
    on_host: bool = False
    int32_offsets: bool = False

    @property
    def recurrent(self) -> bool:
        return self.lifetime == PerRequest(recurrent=True)


@dataclass(frozen=True)
class LayerState:
    """The storage of one layer, by part name. Entries that were never written may hold anything, NaN included."""

    layer: int
    parts: Mapping[str, torch.Tensor]
    page_size: int | None = None
    """Set for a host's tensors, so that its batches can be checked against them."""

    def __getitem__(self, name: str) -> torch.Tensor:
        if name not in self.parts:
            raise ModelingError(f"Layer {self.layer} has no storage for its {name}. Give it some with attach_state.")
        return self.parts[name]

    def __reduce__(self) -> str | tuple[Any, ...]:
        if self.parts:
            raise cannot_pickle("A model with a KV cache")
        return LayerState, (self.layer, {}, self.page_size)
