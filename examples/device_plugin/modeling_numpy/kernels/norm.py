"""RMSNorm and LayerNorm in numpy, in place of `modeling.kernels.reference.norm`."""

import numpy as np
import torch
from torch import Tensor

from modeling.kernels.reference.norm import Normalisation


def normalise(x: Tensor, norm: Normalisation, residual: Tensor | None = None) -> Tensor:
    y = x.float().numpy()
    y = y - y.mean(-1, keepdims=True) if norm.centred else y
    y = y / np.sqrt(np.square(y).mean(-1, keepdims=True) + norm.eps)
    if norm.weight is not None:
        y *= norm.weight.float().numpy() + norm.offset
    for term in (norm.bias, residual):
        y += 0 if term is None else term.float().numpy()
    return torch.from_numpy(y).to(x.dtype)
