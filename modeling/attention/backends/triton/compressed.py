"""DeepSeek-V4's compressed attention on the Triton kernels."""

import torch

from modeling.attention.backends.reference import compressed
from modeling.attention.backends.triton.indexed import TritonIndexerBackend, beyond_limits
from modeling.attention.specs.compressed import CompressedSpec
from modeling.kernels.triton.sparse import compressor


class Compressed(TritonIndexerBackend[CompressedSpec], compressed.Compressed):
    softmax_pool = staticmethod(compressor.softmax_pool)

    def unsupported(self, spec: CompressedSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return beyond_limits(spec.size, 0, spec.indexer)
