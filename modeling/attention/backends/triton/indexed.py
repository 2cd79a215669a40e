"""DeepSeek Sparse Attention on the Triton kernels, and the base that compressed attention shares with it."""

import torch

from modeling.attention import Capture
from modeling.attention.backend import SpecT
from modeling.attention.backends.indexer import IndexerBackend
from modeling.attention.backends.reference import indexed
from modeling.attention.specs.indexed import IndexedSpec, IndexerSpec
from modeling.kernels.triton.sparse import attention as sparse_attention
from modeling.kernels.triton.sparse import indexer as indexer_kernels
from modeling.kernels.triton.sparse import norm_rope, pooled_keys

MAX_SIZE, MAX_ROTARY = 512, 64
MAX_INDEX_HEADS, MAX_INDEX_SIZE = 64, 256


def beyond_limits(size: int, rotary: int, indexer: IndexerSpec | None) -> list[str]:
    """Reasons to refuse a layer whose tiles would not fit in shared memory."""
    limits = [("vectors", size, MAX_SIZE), ("rotary keys", rotary, MAX_ROTARY)]
    if indexer:
        limits += [("indexer keys", indexer.size, MAX_INDEX_SIZE), ("indexer groups", indexer.heads, MAX_INDEX_HEADS)]
    return [f"{what} of size {value} exceed {limit}" for what, value, limit in limits if value > limit]


class TritonIndexerBackend(IndexerBackend[SpecT]):
    norm_rope = staticmethod(norm_rope.norm_rope)
    select_top_k = staticmethod(indexer_kernels.select_top_k)
    select_groups = staticmethod(indexer_kernels.select_groups)
    attend = staticmethod(sparse_attention.attend_sparse)

    def capture(self, spec: SpecT) -> Capture:
        return Capture.DECODE


class Indexed(TritonIndexerBackend[IndexedSpec], indexed.Indexed):
    def unsupported(self, spec: IndexedSpec, device: torch.device, dtype: torch.dtype) -> list[str]:
        return beyond_limits(spec.latent.rank, spec.latent.rotary.width, spec.indexer)

    def capture(self, spec: IndexedSpec) -> Capture:
        return Capture.VERIFY

    def follows_positions(self, spec: IndexedSpec) -> bool:
        return True


class ReusedIndex(Indexed, indexed.ReusedIndex):
    pass


class PooledIndex(Indexed, indexed.PooledIndex):
    pool_index_keys = staticmethod(pooled_keys.pool_index_keys)
