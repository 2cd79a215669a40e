"""A quantised copy of an LM head, for a drafter that would otherwise spend most of its time on reading the head."""

from torch import Tensor

from modeling.kernels.reference.rescoring import rescore
from modeling.layers.dispatch import KernelOp
from modeling.layers.linear import Linear


class CoarseHead(Linear):
    """It only finds candidates, whose logits then come from the exact head. So few drafts change."""

    rescore = KernelOp(rescore)

    def logits(self, hidden: Tensor, exact: Linear) -> Tensor:
        return self.rescore(self(hidden), hidden, exact.weight)
