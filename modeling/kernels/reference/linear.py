"""A matrix product with its neighbours: the norm before it, and the activation or residual after."""

import torch.nn.functional as F
from torch import Tensor

from modeling.kernels.reference.activation import Activation, activate
from modeling.kernels.reference.norm import Normalisation, normalise


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    norm: Normalisation | None = None,
    activation: Activation | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """residual + activation(norm(x) @ weight.T + bias), for x of [tokens, in]. `residual` may be overwritten."""
    y = F.linear(x if norm is None else normalise(x, norm), weight, bias)
    if activation is not None:
        y = activate(y, activation)
    return y if residual is None else y.add_(residual)
