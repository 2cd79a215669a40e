"""One layer with storage for three sequences, for the cases that bring their own steps."""

import torch
from torch import Tensor

from modeling.arrays import Array, ceil_div
from modeling.attention import AttentionSpec, Backend, ForwardBatch, LayerState, Spec
from modeling.cache import Pool
from modeling.cache.layout import Layout
from modeling.testing import definition
from modeling.testing.scenario import TOLERANCE, Mismatch

LENGTH = 140


class LoneLayer:
    """Each sequence has scattered pages for LENGTH tokens, which start full of NaN."""

    def __init__(self, backend: Backend, spec: Spec, device: torch.device, dtype: torch.dtype) -> None:
        self.backend, self.spec, self.device, self.dtype = backend, spec, device, dtype
        self._generator = torch.Generator().manual_seed(0)
        self._page = 16 * backend.page_size(spec)
        count = 3 * ceil_div(LENGTH, self._page)
        self._table = (1 + torch.randperm(count, generator=self._generator)).view(3, -1).to(device)
        backend.prepare([spec], device, dtype)
        layout = Layout(backend.state(spec), dtype, self._page, count, count, requests=3, images=3)
        parts = {p.name: Pool().allocate(p, layout.shape(p), p.dtype or dtype, device) for p in layout.parts}
        for part in spec.state():
            parts[part.name].fill_(torch.nan)
        self.state = LayerState(0, parts)

    def draw(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self.dtype)

    def batch(self, first: Array, counts: Array) -> ForwardBatch:
        return ForwardBatch.from_block_table(self._table, counts, first + counts, self._page)

    def compare(self, out: Tensor, exact: Tensor, first: Array, counts: Array) -> float:
        """The largest error of a token, which must be within the tolerance."""
        errors = (out.cpu() - exact).flatten(1).norm(dim=1) / exact.flatten(1).norm(dim=1).clamp(min=1e-30)
        if not (error := float(errors.max())) <= TOLERANCE[self.dtype]:
            raise Mismatch(f"error {error:.1e} in a step of {counts.tolist()} tokens after {first.tolist()}")
        return error


def attended(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Tensor:
    """Attention in float64 under the mask `visible` [queries, keys]."""
    k, v = (x.double().repeat_interleave(spec.heads // spec.kv_heads, 1) for x in (k, v))
    weights = definition.softmax(torch.einsum("qhd,khd->hqk", q.double(), k) * spec.scale, visible)
    return torch.einsum("hqk,khd->qhd", weights.nan_to_num(), v)
