"""Qwen4's hyper-connections: gated residual streams, held as [tokens, streams, hidden]."""

from collections.abc import Callable

from torch import Tensor, nn

from modeling import checks
from modeling.kernels.reference.gated_residual import Mixer, Streams, read_streams
from modeling.kernels.reference.norm import Normalisation
from modeling.layers.dispatch import KernelOp
from modeling.layers.linear import Linear, plain_weights
from modeling.layers.norm import RMSNorm
from modeling.layers.user_hooks import is_hooked

__all__ = ["GatedMean", "GatedResidual", "StreamNorm", "Streams"]


class StreamNorm(RMSNorm):
    """An RMSNorm of each stream, with a gain of 1 + weight. The streams' weights are stored end to end."""

    def __init__(self, streams: int, hidden: int, eps: float) -> None:
        super().__init__(streams * hidden, eps, offset=1.0)
        self.streams = streams

    def operands(self) -> Normalisation:
        return Normalisation(self.weight.view(self.streams, -1), self.eps, offset=self.offset)


class GatedMean(nn.Module):
    """mean(sigmoid(up(silu(down(n) / streams))) * n) over the streams, where n is the normed streams."""

    read_streams = KernelOp(read_streams)

    def __init__(self, streams: int, hidden: int, rank: int, eps: float) -> None:
        super().__init__()
        checks.integer("The number of residual streams", streams, least=1)
        self.hc_norm = StreamNorm(streams, hidden, eps)
        self.input_mix_weight_down = Linear(streams * hidden, rank)
        self.input_mix_weight_up = Linear(rank, streams * hidden)

    def read(self, streams: Tensor | Streams, inject: Linear | None = None) -> tuple[Tensor, Tensor, Tensor | None]:
        layers = self.input_mix_weight_down, self.input_mix_weight_up, inject
        mixer = Mixer(self.hc_norm.operands(), *layers, plain_weights(*filter(None, layers)))
        return self.read_streams(streams if isinstance(streams, Streams) else Streams(streams), mixer)

    def forward(self, streams: Tensor | Streams) -> Tensor:
        return self.read(streams)[0]


class GatedResidual(GatedMean):
    """In place of x + block(norm(x)): the block reads the gated mean, and each stream gets a share of its output."""

    def __init__(self, streams: int, hidden: int, rank: int, eps: float) -> None:
        super().__init__(streams, hidden, rank, eps)
        self.block_inject_weight = Linear(streams * hidden, streams)

    def forward(self, streams: Tensor | Streams, block: Callable[[Tensor], Tensor]) -> Tensor | Streams:  # type: ignore[override]
        """The next read adds the block's output to the streams. Only for a user's hooks is that done here."""
        x, values, logits = self.read(streams, self.block_inject_weight)
        result = Streams(values, block(x), logits)
        return result.clone() if is_hooked(self) else result
