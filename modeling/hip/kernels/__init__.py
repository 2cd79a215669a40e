"""The Triton implementations of `fetch`, `prune` and `attend`, which `hip.definition` defines in torch."""

from modeling.hip.kernels.attention import attend
from modeling.hip.kernels.pruning import prune
from modeling.hip.kernels.reading import fetch

__all__ = ["attend", "fetch", "prune"]
