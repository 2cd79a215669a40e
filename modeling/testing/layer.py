"""One layer of a scenario: its inputs, its storage, and the outputs that its definition gives."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from modeling.arrays import Array
from modeling.attention import Backend, Fixed, LastTokens, LayerState, PerRequest, Spec, StatePart
from modeling.cache import Pool
from modeling.cache.layout import Layout
from modeling.testing.cases import Draw, cases_of, in_float64, map_tensors
from modeling.testing.pages import SPARE, Pages

ALL_UP_TO = 400
"""In a sequence longer than this, only some outputs are compared. The others must merely be finite."""
STALE = 3.0
"""What odd layers' storage is filled with."""


class Layer:
    """A layer under test. Even ones start with storage full of NaN, and get inputs that are slices of one projection.

    Odd layers start with finite leftovers, which no test for NaN can tell from real entries, and each of their inputs
    has a stride of its own.
    """

    def __init__(
        self,
        index: int,
        spec: Spec,
        backend: Backend,
        pages: Pages,
        tokens: int,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        self.spec, self.cases, self._pages, self._device = spec, cases_of(spec), pages, device
        self._odd = index % 2
        self._draw = Draw(tokens, dtype, torch.Generator().manual_seed(index))
        self._inputs = self.cases.inputs(spec, self._draw)
        self.exact: Tensor | None = None
        """The definition's outputs by token, and NaN where it was not computed."""

        self._parts = backend.state(spec)
        sizes = {"pages": pages.count - 1, "window_pages": pages.count - 1, "requests": len(pages.rows) + SPARE}
        layout = Layout(self._parts, dtype, pages.page_size, **sizes)  # type: ignore[arg-type]
        storage = {p.name: Pool().allocate(p, layout.shape(p), p.dtype or dtype, device) for p in self._parts}
        self.state = LayerState(index, storage)
        self._filling = STALE if self._odd else torch.nan
        for part in self._filled_parts():
            storage[part.name].fill_(self._filling)

    def _filled_parts(self) -> list[StatePart]:
        return [p for p in self._parts if self.state[p.name].is_floating_point() and not isinstance(p.lifetime, Fixed)]

    def _take(self, x: Tensor, tokens: Tensor) -> Tensor:
        return x[tokens] if any(x is per_token for per_token in self._draw.per_token) else x

    @property
    def weights(self) -> list[Tensor]:
        """The inputs that are the same for all tokens. A change holds for the sequences that are defined after it."""
        tensors: list[Tensor] = []
        map_tensors(tensors.append, self._inputs)
        return [x for x in tensors if not any(x is per_token for per_token in self._draw.per_token)]

    def define(self, sequence: Array, indices: Array) -> None:
        """Put the outputs for the tokens of `sequence` at `indices` of `exact`."""
        tokens, positions = torch.from_numpy(sequence.copy()), torch.arange(len(sequence))
        positions = (
            positions
            if len(positions) <= ALL_UP_TO
            else positions[(positions % 61 == 0) | (positions >= len(positions) - 40)]
        )
        inputs = map_tensors(lambda x: in_float64(self._take(x, tokens)), self._inputs)
        outputs = self.cases.define(self.spec, inputs, positions)
        if self.exact is None:
            self.exact = outputs.new_full((len(self._draw.per_token[0]), *outputs.shape[1:]), torch.nan)
        self.exact[torch.from_numpy(indices)[positions]] = outputs

    def inputs(self, tokens: Array) -> tuple[object, list[Tensor]]:
        """What the backend gets for these tokens, and the tensors among it."""
        chosen, sliced, views = torch.from_numpy(tokens), self._draw.sliced, dict[int, Tensor]()
        for gap, group in enumerate([[x] for x in sliced] if self._odd else [sliced] if sliced else []):
            columns = [x[chosen].flatten(1) for x in group]
            rows = torch.cat([*columns, columns[0].new_full((len(tokens), 16 * gap), torch.nan)], 1).to(self._device)
            pieces = rows.split([*(column.shape[1] for column in columns), 16 * gap], 1)
            views |= {id(x): piece.unflatten(1, x.shape[1:]) for x, piece in zip(group, pieces, strict=False)}
        tensors: list[Tensor] = []

        def to_device(x: Tensor) -> Tensor:
            tensors.append(views[id(x)] if id(x) in views else self._take(x, chosen).to(self._device, copy=True))
            return tensors[-1]

        return map_tensors(to_device, self._inputs), tensors

    def recurrent(self) -> list[Tensor]:
        return [self.state[part.name] for part in self._parts if part.recurrent]

    def poison(self, window_pages: Sequence[int] | Array) -> None:
        for part in self._filled_parts():
            for page in window_pages if isinstance(part.lifetime, LastTokens) else ():
                self.state[part.name][page].fill_(self._filling)

    def storage_problem(self, finished: bool) -> str | None:
        """What is wrong with the pages and rows that the backend has written, if anything is."""
        written = False
        for part in self._filled_parts():
            values = self.state[part.name].flatten(1).float().cpu()
            window = isinstance(part.lifetime, LastTokens)
            changed = np.flatnonzero((values != STALE if self._odd else ~values.isnan()).any(1))
            what = "row" if isinstance(part.lifetime, PerRequest) else "page"
            owned = self._pages.rows if what == "row" else [*self._pages.window_owned] if window else self._pages.owned
            if len(unowned := np.setdiff1d(changed, [0, *owned])):
                hint = ". Window layers have their own pages, in `batch.window_table`" * window
                return f"{what} {unowned[0]} of {part.name} was written, which belongs to no request{hint}"
            written |= bool(len(changed))
        stored_nothing = finished and not written and self._filled_parts()
        return "nothing was stored in the layer's state" if stored_nothing else None
