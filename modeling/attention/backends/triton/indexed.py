"""Indexed layers on the Triton kernels."""

import torch

from modeling.attention.backends.reference import indexed
from modeling.attention.backends.triton.indexer import TritonIndexerBackend, beyond_limits
from modeling.attention.specs.indexed import IndexedSpec


class Indexed(TritonIndexerBackend[IndexedSpec], indexed.Indexed):
    def unsupported(self, spec: IndexedSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return beyond_limits(spec.latent.rank, spec.latent.rotary.width, spec.indexer)


class ReusedIndex(Indexed, indexed.ReusedIndex):
    pass
