"""The token embedding and the LM head."""

from torch import Tensor, nn

from modeling.kernels.reference.narrow import NarrowWeight
from modeling.layers.linear import Linear
from modeling.layers.norm import WeightlessRMSNorm
from modeling.layers.weights import parameter


class Embedding(nn.Module):
    def __init__(self, count: int, hidden: int) -> None:
        super().__init__()
        self.weight = parameter(count, hidden)

    def forward(self, ids: Tensor) -> Tensor:
        return self.lookup(ids)

    def lookup(self, ids: Tensor) -> Tensor:
        """The rows as they are stored."""
        if isinstance(self.weight, NarrowWeight):
            return self.weight.stored.index_select(0, ids).float()
        # On a GPU, index_select copies up to 16 rows one after another. With int32, this gather is wrong on the CPU.
        return self.weight.gather(0, ids.long()[:, None].expand(-1, self.weight.shape[1]))


class NormedEmbedding(Embedding):
    """The norm is inside the module, as in transformers, so that LoRA and hooks come after it."""

    def __init__(self, count: int, hidden: int, eps: float) -> None:
        super().__init__(count, hidden)
        self.embed_norm = WeightlessRMSNorm(eps)

    def forward(self, ids: Tensor) -> Tensor:
        return self.embed_norm(self.lookup(ids))


class Head(Linear):
    """Hidden states to logits. A tied head shares the embedding's weight, unless the checkpoint stores another."""

    def __init__(self, embedding: Embedding, tied: bool) -> None:
        vocabulary, hidden = embedding.weight.shape
        super().__init__(hidden, vocabulary)
        if tied:
            self.weight = embedding.weight
