"""Compressed layers on the Triton kernels."""

import torch

from modeling.attention.backends.reference import compressed
from modeling.attention.backends.triton.picking import TritonPicking, beyond_limits
from modeling.attention.compressed import CompressedSpec
from modeling.kernels.triton import pooling


class Compressed(TritonPicking[CompressedSpec], compressed.Compressed):
    pool = staticmethod(pooling.pool)

    def unsupported(self, spec: CompressedSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return beyond_limits(spec.size, 0, spec.indexer)
