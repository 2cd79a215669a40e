"""The cases of `check-backend` for a block drafter's attention."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from modeling.attention import AttentionInputs, AttentionSpec, Backend
from modeling.attention.specs.block import BlockSpec, ContextInputs
from modeling.testing import definition
from modeling.testing.cases import rotary
from modeling.testing.lone_layer import LENGTH, LoneLayer, attended

_FULL = AttentionSpec(4, 2, 64, rotary=rotary(64))
_WINDOWED = replace(_FULL, window=21)
FEATURES = {
    "drafter's blocks": BlockSpec(_FULL, 8),
    "drafter's blocks in a window": BlockSpec(_WINDOWED, 7),
    "drafter's blocks, causal and anchored": BlockSpec(_WINDOWED, 5, causal=True, anchored=True),
}
ROUNDS = ([90, 3, 30], [1, 5, 2], [4, 1, 1])
"""The tokens that each round adds to three contexts. They overwrite the block of the round before."""


def _define(spec: BlockSpec, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """q is a block. k and v are its context, and then the block."""
    assert spec.dense.rotary
    keys = torch.arange(len(k))
    queries = keys[-spec.size :, None]
    visible = keys > (queries[:1] if spec.anchored else queries) - (spec.dense.window or LENGTH)
    q = definition.rotated(q.double(), spec.dense.rotary, queries[:, 0])
    k = definition.rotated(k.double(), spec.dense.rotary)
    return attended(spec.dense, q, k, v, visible & (keys <= queries) if spec.causal else visible)


@torch.inference_mode()
def check_blocks(backend: Backend, spec: BlockSpec, device: torch.device, dtype: torch.dtype) -> float:
    """Check `backend` on one of FEATURES. Returns the largest error."""
    layer, dense = LoneLayer(backend, spec, device, dtype), spec.dense
    context = layer.draw(2, 3, LENGTH, dense.kv_heads, dense.head_dim)
    lengths, sizes, worst = np.zeros(3, np.int64), np.full(3, spec.size), 0.0
    for counts in map(np.array, ROUNDS):
        new = torch.cat([context[:, i, lengths[i] : lengths[i] + counts[i]] for i in range(3)], 1).to(device)
        backend.run(spec, ContextInputs(*new), layer.state, backend.plan(spec, layer.batch(lengths, counts)))
        lengths = lengths + counts

        q = layer.draw(3, spec.size, dense.heads, dense.head_dim)
        kv = layer.draw(2, 3, spec.size, dense.kv_heads, dense.head_dim)
        exact = [_define(spec, q[i], *torch.cat([context[:, i, : lengths[i]], kv[:, i]], 1)) for i in range(3)]
        inputs = AttentionInputs(*(x.flatten(0, 1).to(device) for x in (q, *kv)))
        plan = backend.plan(spec, replace(layer.batch(lengths, sizes), verify=True))
        out = backend.run(spec, inputs, layer.state, plan)
        worst = max(worst, layer.compare(out, torch.cat(exact), lengths, sizes))
    return worst
