"""Mamba-2's scan in chunked form (state space duality) over padded requests, and the gate that follows it.

N requests, L tokens, H heads, G groups, P head size, S state size.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference.delta_rule import BLOCK


def scan(x: Tensor, b: Tensor, c: Tensor, log_decay: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """x [N, L, H, P], times its time step; b, c [N, L, G, S]; log_decay [N, L, H]; state [N, H, P, S]. All float32.

    Returns the outputs [N, L, H, P] and the state after the last token.
    """
    groups = (b.shape[2], -1)
    outputs = []
    by_group = (t.transpose(1, 2).unflatten(1, groups).split(BLOCK, 3) for t in (x, b, c, log_decay[..., None]))
    state = state.unflatten(1, groups)
    for values, keys, queries, log_decays in zip(*by_group, strict=True):
        total = log_decays.cumsum(3)
        since_start, between = total.exp(), (total - total.mT).tril().exp().tril()
        outputs.append(since_start * (queries @ state.mT) + (queries @ keys.mT * between) @ values)
        state = since_start[..., -1:, :] * state + (values.mT * between[..., -1:, :]) @ keys
    return torch.cat(outputs, 3).flatten(1, 2).transpose(1, 2), state.flatten(1, 2)


def gate_and_norm(x: Tensor, gate: Tensor, weight: Tensor | None, size: int, eps: float, gate_first: bool) -> Tensor:
    """x * silu(gate), both [tokens, channels]. With a `weight`, each run of `size` channels also gets an RMSNorm.

    The norm takes the product if `gate_first`, and otherwise x.
    """
    y, factor = x.float(), F.silu(gate.float())
    if weight is None:
        return (y * factor).to(x.dtype)
    y = F.rms_norm((y * factor if gate_first else y).unflatten(1, (-1, size)), [size], eps=eps).flatten(1) * weight
    return (y if gate_first else y * factor).to(x.dtype)
