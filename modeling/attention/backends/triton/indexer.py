"""What indexed and compressed layers share on the Triton kernels."""

from modeling.attention import Capture
from modeling.attention.backend import SpecT
from modeling.attention.backends.indexer import IndexerBackend
from modeling.attention.specs.indexed import IndexerSpec
from modeling.kernels.triton import indexer as indexer_kernels
from modeling.kernels.triton import norm_rope, sparse_attention

MAX_SIZE, MAX_ROTARY = 512, 64
MAX_INDEX_HEADS, MAX_INDEX_SIZE = 64, 128


def beyond_limits(size: int, rotary: int, indexer: IndexerSpec | None) -> list[str]:
    """Tiles larger than these would not fit in shared memory."""
    limits = [("vectors", size, MAX_SIZE), ("rotary keys", rotary, MAX_ROTARY)]
    if indexer:
        limits += [("indexer keys", indexer.size, MAX_INDEX_SIZE), ("indexer groups", indexer.heads, MAX_INDEX_HEADS)]
    return [f"{what} of size {value} exceed {most}" for what, value, most in limits if value > most]


class TritonIndexerBackend(IndexerBackend[SpecT]):
    norm_rope = staticmethod(norm_rope.norm_rope)
    select_top_k = staticmethod(indexer_kernels.select_top_k)
    attend = staticmethod(sparse_attention.attend_sparse)

    def capture(self, spec: SpecT) -> Capture:
        return Capture.DECODE
