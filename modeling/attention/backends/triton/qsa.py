"""Qwen Sparse Attention on the Triton kernels."""

import torch

from modeling.attention import Capture
from modeling.attention.backends.qsa import QSABackend
from modeling.attention.backends.triton.dense import Dense
from modeling.attention.backends.triton.indexed import TritonIndexerBackend, beyond_limits
from modeling.attention.specs.qsa import QSASpec
from modeling.kernels.triton.sparse import index_keys


class QSA(QSABackend, TritonIndexerBackend[QSASpec]):
    dense_class = Dense
    store_index_keys = staticmethod(index_keys.store_index_keys)

    def unsupported(self, spec: QSASpec, device: torch.device, dtype: torch.dtype) -> list[str]:  # type: ignore[override]
        return beyond_limits(0, 0, spec.indexer) + super().unsupported(spec, device, dtype)

    def capture(self, spec: QSASpec) -> Capture:  # type: ignore[override]
        return Capture.ALWAYS

    def follows_positions(self, spec: QSASpec) -> bool:
        return True
