"""Hyper-connections (mHC): several residual streams, held as [tokens, streams, hidden]."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from modeling import checks
from modeling.kernels.reference.hyper_connections import HCWeights, hc_post, hc_pre
from modeling.layers.dispatch import KernelOp
from modeling.layers.weights import parameter


class HyperHead(nn.Module):
    """A weighted sum of the streams, with weights that are made from the streams themselves."""

    read = KernelOp(hc_pre)

    def __init__(self, streams: int, hidden: int, norm_eps: float, eps: float, rounds: int = 0) -> None:
        super().__init__()
        checks.integer("The number of residual streams", streams, least=1)
        logits = streams * (2 + streams) if rounds else streams
        self.fn = parameter(logits, streams * hidden, dtype=torch.float32)
        self.base = parameter(logits, dtype=torch.float32)
        self.scale = parameter(3 if rounds else 1, dtype=torch.float32)
        self.settings = float(norm_eps), checks.positive("The epsilon of a hyper-connection", eps), rounds

    def operands(self) -> HCWeights:
        return HCWeights(self.fn, self.base, self.scale, *self.settings)

    def merge(self, streams: Tensor) -> Tensor:
        return self.read(streams, self.operands())[0]


class HyperConnection(HyperHead):
    """In place of x + block(x): the block reads a sum of the streams, and its output is added to mixtures of them.

    `rounds` of Sinkhorn balancing make the mixture doubly stochastic, so that it neither grows nor shrinks the signal.
    """

    write = KernelOp(hc_post)

    def __init__(self, streams: int, hidden: int, norm_eps: float, eps: float, rounds: int) -> None:
        checks.integer("The number of Sinkhorn rounds", rounds, least=1)
        super().__init__(streams, hidden, norm_eps, eps, rounds)

    def forward(self, streams: Tensor, block: Callable[[Tensor], Tensor]) -> Tensor:
        x, weights = self.read(streams, self.operands())
        assert weights is not None
        return self.write(streams, block(x), weights)
