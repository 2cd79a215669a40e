"""RoPE from tables of cosines and sines, as transformers' model code holds it."""

import torch
from torch import Tensor


def rotate_by_tables(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """q and k are [tokens, heads, size], and the tables [tokens, size]. Channel i pairs with channel i + size / 2."""

    def rotated(x: Tensor) -> Tensor:
        first, second = x.float().chunk(2, -1)
        return (x.float() * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]).to(x.dtype)

    return rotated(q), rotated(k)
