"""The kinds of stateful layer. Each says which classes run it, and how tensor parallelism shards it."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

from modeling.attention.backend import Backend
from modeling.attention.spec import Spec
from modeling.attention.specs.block import BlockSpec
from modeling.attention.specs.compressed import CompressedSpec
from modeling.attention.specs.conv import ConvSpec
from modeling.attention.specs.cross import CrossAttentionSpec
from modeling.attention.specs.dense import AttentionSpec
from modeling.attention.specs.gated_delta import GatedDeltaSpec, KDASpec
from modeling.attention.specs.indexed import IndexedSpec, PooledIndexSpec, ReusedIndexSpec
from modeling.attention.specs.latent import LatentSpec
from modeling.attention.specs.mamba2 import Mamba2Spec
from modeling.attention.specs.qsa import QSASpec
from modeling.attention.specs.token_history import TokenHistorySpec
from modeling.attention.specs.variants import ChunkedSpec, SharedKVSpec
from modeling.plugins import Registry


class LayerKind:
    """One kind of layer, registered under the `kind` of its spec. A "package.module:name" is imported when needed."""

    spec: ClassVar[type[Spec]]
    """The class that `sharding` is written for. A subclass may have more that depends on heads, so it stays whole."""
    backends: ClassVar[Mapping[str, type[Backend] | str]] = {}
    """What runs this kind for the backends "torch", "cpu", "triton" and "flashinfer". One left out refuses it."""
    sharding: ClassVar[Callable[[Any], str] | str | None] = None
    """Takes the `modeling.parallel.Block` around such a layer, shards it, and returns a line for `explain`.

    Without one, the block stays whole on every rank.
    """
    cases: ClassVar[type | str | None] = None
    """A subclass of `modeling.testing.Cases`. Without one, `check-backend` leaves this kind out."""


_FOLDERS = {"torch": "reference", "cpu": "cpu", "triton": "triton", "flashinfer": "flashinfer"}
_USUAL = ("torch", "triton")
_WITH_CPU = (*_USUAL, "cpu")


def _built_in(
    spec: type[Spec], backend: str, sharding: str | None, cases: str | None, backends: Iterable[str] = _USUAL
) -> type[LayerKind]:
    """The three strings lie under a backend's folder, under `modeling.parallel` and under `modeling.testing.kinds`."""
    fields = {
        "spec": spec,
        "backends": {name: f"modeling.attention.backends.{_FOLDERS[name]}.{backend}" for name in backends},
        "sharding": sharding and f"modeling.parallel.{sharding}",
        "cases": cases and f"modeling.testing.kinds.{cases}",
    }
    return type(spec.__name__.removesuffix("Spec"), (LayerKind,), fields)


_BUILT_IN = (
    _built_in(AttentionSpec, "dense:Dense", "rules:shard_dense", "dense:DenseCases", _FOLDERS),
    _built_in(ChunkedSpec, "variants:Chunked", "rules:shard_dense_variant", "variants:ChunkedCases", _WITH_CPU),
    _built_in(SharedKVSpec, "variants:SharedKV", "rules:shard_shared_kv", "variants:SharedKVCases", _WITH_CPU),
    _built_in(BlockSpec, "block:BlockBackend", "rules:shard_dense_variant", None),
    _built_in(CrossAttentionSpec, "cross:Cross", "rules:shard_dense_variant", None),
    _built_in(LatentSpec, "latent:Latent", "rules:shard_latent", "latent:LatentCases", (*_USUAL, "flashinfer")),
    _built_in(IndexedSpec, "indexed:Indexed", "rules:shard_indexed", "indexed:IndexedCases"),
    _built_in(ReusedIndexSpec, "indexed:ReusedIndex", "rules:shard_indexed", "variants:ReusedIndexCases"),
    _built_in(PooledIndexSpec, "indexed:PooledIndex", "rules:shard_indexed", "indexed:PooledIndexCases"),
    _built_in(CompressedSpec, "compressed:Compressed", "rules:shard_latent", "compressed:CompressedCases"),
    _built_in(QSASpec, "qsa:QSA", "rules:shard_qsa", "qsa:QSACases", _WITH_CPU),
    _built_in(TokenHistorySpec, "token_history:TokenHistory", None, "qsa:TokenHistoryCases", _WITH_CPU),
    _built_in(
        GatedDeltaSpec,
        "recurrent:GatedDelta",
        "recurrent_rules:shard_gated_delta",
        "recurrent:GatedDeltaCases",
        _WITH_CPU,
    ),
    _built_in(KDASpec, "recurrent:GatedDelta", "recurrent_rules:shard_kda", "recurrent:KDACases", _WITH_CPU),
    _built_in(Mamba2Spec, "recurrent:Mamba2", "recurrent_rules:shard_mamba2", "recurrent:Mamba2Cases", _WITH_CPU),
    _built_in(ConvSpec, "recurrent:Conv", "recurrent_rules:shard_conv", "recurrent:ConvCases", _WITH_CPU),
)
layer_kinds: Registry[LayerKind] = Registry("layer kind", LayerKind, {kind.spec.kind: kind for kind in _BUILT_IN})


def kind_of(spec: Spec | type[Spec]) -> type[LayerKind]:
    """The `LayerKind` of a spec. An unregistered one has no sharding rule, and needs a backend that takes its spec."""
    return layer_kinds[spec.kind] if spec.kind in layer_kinds.entries else LayerKind
