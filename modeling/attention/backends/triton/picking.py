"""What indexed and compressed layers share on the Triton kernels."""

from modeling.attention import Capture
from modeling.attention.backend import SpecT
from modeling.attention.backends.picking import PickingBackend
from modeling.attention.indexed import IndexerSpec
from modeling.kernels.triton import picking, sparse, turn

MAX_SIZE, MAX_ROTARY = 512, 64
MAX_INDEX_HEADS, MAX_INDEX_SIZE = 64, 128


def beyond_limits(size: int, rotary: int, indexer: IndexerSpec | None) -> list[str]:
    """Tiles larger than these would not fit in shared memory."""
    limits = [("vectors", size, MAX_SIZE), ("rotary keys", rotary, MAX_ROTARY)]
    if indexer:
        limits += [("indexer keys", indexer.size, MAX_INDEX_SIZE), ("indexer groups", indexer.heads, MAX_INDEX_HEADS)]
    return [f"{what} of size {value} exceed {most}" for what, value, most in limits if value > most]


class TritonPicking(PickingBackend[SpecT]):
    turn = staticmethod(turn.turn)
    pick = staticmethod(picking.pick)
    attend = staticmethod(sparse.attend_sparse)

    def capture(self, spec: SpecT) -> Capture:
        return Capture.DECODE
