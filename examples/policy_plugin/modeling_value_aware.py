"""Value-aware token pruning (Guo, Kamigaito and Watanabe, 2024), as an eviction policy."""

import torch
from torch import Tensor


def value_aware(attention: Tensor, values: Tensor, positions: Tensor, window: int = 32, sink_tokens: int = 4) -> Tensor:
    """The tokens that add most to the newest outputs: their attention weight times the L1 norm of their value.

    Attention sinks have tiny values but must stay, and so must the newest tokens, which few queries have seen.
    """
    weights = attention.mean((2, 3))  # Over the query heads of each KV head, and over the newest queries.
    scores = weights * torch.linalg.vector_norm(values, 1, dim=-1, dtype=torch.float32)
    protected = (positions < sink_tokens) | (positions > positions[..., -1:] - window)
    return scores.masked_fill(protected, torch.inf)
