"""The gated delta rule of Gated DeltaNet and KDA, in chunked form over padded requests. All in float32.

N requests, L tokens, H value heads, K key size, V value size.
"""

import torch
from torch import Tensor

BLOCK = 64
CHANNEL_BLOCK = 16
L2_NORM_EPS = 1e-6


def l2_norm(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + L2_NORM_EPS)


def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """q, k [N, H, L, K]; v [N, H, L, V]; beta, log_decay [N, H, L, 1]; the recurrent state [N, H, K, V].

    Returns the outputs [N, H, L, V] and the state after the last token. A token whose beta and log_decay are 0 leaves
    the state as it was.
    """
    outputs = []
    blocks = zip(*(x.split(BLOCK, 2) for x in (q, k, v, beta, log_decay)), strict=True)
    for queries, keys, values, betas, log_decays in blocks:
        total = log_decays.cumsum(2)
        since_start, between = total.exp(), (total - total.mT).tril().exp().tril()
        # Each token writes what the state fails to predict, and that state holds the block's earlier writes.
        errors = betas * (values - since_start * (keys @ state))
        overlaps = betas * (keys @ keys.mT) * between
        writes = torch.linalg.solve_triangular(overlaps, errors, upper=False, unitriangular=True)
        outputs.append(since_start * (queries @ state) + (queries @ keys.mT * between) @ writes)
        state = since_start[:, :, -1:] * state + (keys * between[:, :, -1:].mT).mT @ writes
    return torch.cat(outputs, 2), state


def channel_delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_decay: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """KDA: as `delta_rule`, with a log_decay of [N, H, L, K], so that each channel of a key decays at its own rate."""
    outputs = []
    blocks = zip(*(x.split(CHANNEL_BLOCK, 2) for x in (q, k, v, beta, log_decay)), strict=True)
    for queries, keys, values, betas, log_decays in blocks:
        total = log_decays.cumsum(2)
        since_start = total.exp()
        decayed = (
            keys[:, :, None] * (total[:, :, :, None] - total[:, :, None]).clamp(max=0).exp()
        )  # [reader, writer, K]
        overlaps, reads = ((decayed @ x[..., None])[..., 0].tril() for x in (keys, queries))
        errors = betas * (values - (keys * since_start) @ state)
        writes = torch.linalg.solve_triangular(betas * overlaps, errors, upper=False, unitriangular=True)
        outputs.append((queries * since_start) @ state + reads @ writes)
        state = since_start[:, :, -1:].mT * state + decayed[:, :, -1].mT @ writes
    return torch.cat(outputs, 2), state
