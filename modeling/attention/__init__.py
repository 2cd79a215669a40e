"""The contract between models and the attention backends, which write and read their KV cache and recurrent state."""

from modeling.attention.backend import Backend, Capture, Compaction
from modeling.attention.batch import ForwardBatch, PageTable
from modeling.attention.hosting import attach_state, smallest_page, state_parts, stored_specs
from modeling.attention.images import ImageBatch
from modeling.attention.kinds import LayerKind
from modeling.attention.layer import RadixAttention, StatefulLayer
from modeling.attention.metadata import MetadataView
from modeling.attention.plan import Plan, copied, matched, rebound
from modeling.attention.spec import RotarySpec, Spec
from modeling.attention.specs.dense import AttentionInputs, AttentionSpec
from modeling.attention.state import (
    BestTokens,
    EveryToken,
    Fixed,
    LastTokens,
    LayerState,
    OnePer,
    PerImage,
    PerRequest,
    StatePart,
)

__all__ = [
    "AttentionInputs",
    "AttentionSpec",
    "Backend",
    "BestTokens",
    "Capture",
    "Compaction",
    "EveryToken",
    "Fixed",
    "ForwardBatch",
    "ImageBatch",
    "LastTokens",
    "LayerKind",
    "LayerState",
    "MetadataView",
    "OnePer",
    "PageTable",
    "PerImage",
    "PerRequest",
    "Plan",
    "RadixAttention",
    "RotarySpec",
    "Spec",
    "StatePart",
    "StatefulLayer",
    "attach_state",
    "copied",
    "matched",
    "rebound",
    "smallest_page",
    "state_parts",
    "stored_specs",
]
