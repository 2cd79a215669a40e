"""The kinds of stateful layer. Each says which classes run it, and how tensor parallelism shards it."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

from modeling.attention.backend import Backend
from modeling.attention.spec import AttentionSpec, Spec
from modeling.attention.specs.compressed import CompressedSpec
from modeling.attention.specs.conv import ConvSpec
from modeling.attention.specs.cross import CrossAttentionSpec
from modeling.attention.specs.gated_delta import GatedDeltaSpec, KDASpec
from modeling.attention.specs.indexed import IndexedSpec, ReusedIndexSpec
from modeling.attention.specs.latent import LatentSpec
from modeling.attention.specs.mamba2 import Mamba2Spec
from modeling.attention.specs.variants import ChunkedSpec, SharedKVSpec
from modeling.plugins import Registry


class LayerKind:
    """Registered under the `kind` of its spec. A string "package.module:name" is imported when it is needed."""

    spec: ClassVar[type[Spec]]
    """The class that `sharding` is written for. A subclass may have more that depends on heads, so it stays whole."""
    backends: ClassVar[Mapping[str, type[Backend] | str]] = {}
    """What runs this kind for the backends "torch", "triton" and "flashinfer". One that is left out refuses it."""
    sharding: ClassVar[Callable[[Any], str] | str | None] = None
    """Takes the `modeling.parallel.Block` around such a layer, shards it, and returns a line for `explain`.

    Without one, the block stays whole on every rank.
    """
    cases: ClassVar[type | str | None] = None
    """A subclass of `modeling.testing.Cases`. Without one, `check-backend` leaves this kind out."""


class Dense(LayerKind):
    """MHA, GQA and MQA."""

    spec = AttentionSpec
    backends = {
        "torch": "modeling.attention.backends.reference.dense:Dense",
        "triton": "modeling.attention.backends.triton.dense:Dense",
        "flashinfer": "modeling.attention.backends.flashinfer.dense:Dense",
    }
    sharding = "modeling.parallel.rules:shard_dense"
    cases = "modeling.testing.kinds.dense:DenseCases"


class Chunked(LayerKind):
    """Llama 4's chunked attention."""

    spec = ChunkedSpec
    backends = {
        "torch": "modeling.attention.backends.reference.variants:Chunked",
        "triton": "modeling.attention.backends.triton.variants:Chunked",
    }
    sharding = "modeling.parallel.rules:shard_chunked"
    cases = "modeling.testing.kinds.variants:ChunkedCases"


class SharedKV(LayerKind):
    """Attention over an earlier layer's KV cache."""

    spec = SharedKVSpec
    backends = {
        "torch": "modeling.attention.backends.reference.variants:SharedKV",
        "triton": "modeling.attention.backends.triton.variants:SharedKV",
    }
    sharding = "modeling.parallel.rules:shard_shared_kv"
    cases = "modeling.testing.kinds.variants:SharedKVCases"


class Cross(LayerKind):
    """Cross-attention to images."""

    spec = CrossAttentionSpec
    backends = {
        "torch": "modeling.attention.backends.reference.cross:Cross",
        "triton": "modeling.attention.backends.triton.cross:Cross",
    }
    sharding = "modeling.parallel.rules:shard_chunked"


class Latent(LayerKind):
    """MLA."""

    spec = LatentSpec
    backends = {
        "torch": "modeling.attention.backends.reference.latent:Latent",
        "triton": "modeling.attention.backends.triton.latent:Latent",
        "flashinfer": "modeling.attention.backends.flashinfer.latent:Latent",
    }
    sharding = "modeling.parallel.rules:shard_latent"
    cases = "modeling.testing.kinds.latent:LatentCases"


class Indexed(LayerKind):
    """DeepSeek Sparse Attention."""

    spec = IndexedSpec
    backends = {
        "torch": "modeling.attention.backends.reference.indexed:Indexed",
        "triton": "modeling.attention.backends.triton.indexed:Indexed",
    }
    sharding = "modeling.parallel.rules:shard_indexed"
    cases = "modeling.testing.kinds.indexed:IndexedCases"


class ReusedIndex(LayerKind):
    """DeepSeek Sparse Attention on an earlier layer's selection, as in GLM-5."""

    spec = ReusedIndexSpec
    backends = {
        "torch": "modeling.attention.backends.reference.indexed:ReusedIndex",
        "triton": "modeling.attention.backends.triton.indexed:ReusedIndex",
    }
    sharding = "modeling.parallel.rules:shard_indexed"
    cases = "modeling.testing.kinds.variants:ReusedIndexCases"


class Compressed(LayerKind):
    """DeepSeek-V4's compressed attention."""

    spec = CompressedSpec
    backends = {
        "torch": "modeling.attention.backends.reference.compressed:Compressed",
        "triton": "modeling.attention.backends.triton.compressed:Compressed",
    }
    sharding = "modeling.parallel.rules:shard_latent"
    cases = "modeling.testing.kinds.compressed:CompressedCases"


class Recurrent(LayerKind):
    """Gated DeltaNet."""

    spec = GatedDeltaSpec
    backends = {
        "torch": "modeling.attention.backends.reference.recurrent:Recurrent",
        "triton": "modeling.attention.backends.triton.recurrent:Recurrent",
    }
    sharding = "modeling.parallel.recurrent_rules:shard_gated_delta"
    cases = "modeling.testing.kinds.recurrent:GatedDeltaCases"


class KDA(LayerKind):
    """Kimi Delta Attention."""

    spec = KDASpec
    backends = {
        "torch": "modeling.attention.backends.reference.recurrent:KDA",
        "triton": "modeling.attention.backends.triton.recurrent:KDA",
    }
    sharding = "modeling.parallel.recurrent_rules:shard_kda"
    cases = "modeling.testing.kinds.recurrent:KDACases"


class Mamba2(LayerKind):
    """Mamba-2's SSM."""

    spec = Mamba2Spec
    backends = {
        "torch": "modeling.attention.backends.reference.mamba2:Mamba2",
        "triton": "modeling.attention.backends.triton.mamba2:Mamba2",
    }
    sharding = "modeling.parallel.recurrent_rules:shard_mamba2"
    cases = "modeling.testing.kinds.mamba2:Mamba2Cases"


class Conv(LayerKind):
    """LFM2's short convolution."""

    spec = ConvSpec
    backends = {
        "torch": "modeling.attention.backends.reference.conv:Conv",
        "triton": "modeling.attention.backends.triton.conv:Conv",
    }
    sharding = "modeling.parallel.recurrent_rules:shard_conv"
    cases = "modeling.testing.kinds.conv:ConvCases"


_BUILT_IN = (
    *(Dense, Chunked, SharedKV, Cross, Latent, Indexed, ReusedIndex, Compressed),
    *(Recurrent, KDA, Mamba2, Conv),
)
layer_kinds: Registry[LayerKind] = Registry("layer kind", LayerKind, {kind.spec.kind: kind for kind in _BUILT_IN})


def kind_of(spec: Spec | type[Spec]) -> type[LayerKind]:
    """A kind that nobody registered has no sharding rule, and runs only on a backend that takes its spec itself."""
    return layer_kinds[spec.kind] if spec.kind in layer_kinds.entries else LayerKind
