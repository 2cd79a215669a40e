"""The tensor-parallel sharding rules of the built-in layers. Each returns what it did, for `explain`."""

from dataclasses import replace

from modeling.attention import AttentionSpec
from modeling.attention.specs.variants import SharedKVAttention
from modeling.errors import ModelingError
from modeling.layers import Experts, Linear, MixtureOfExperts, Norm
from modeling.layers.attention import FullWidthNormedAttention
from modeling.layers.grouped_linear import GroupedLinear
from modeling.layers.linear import Size, Whole, channels
from modeling.layers.ngram import HostTable
from modeling.parallel.all_reduce import AllReduceMoE, AllReduceRMSNorm, AllReduceRows
from modeling.parallel.block import Block, CannotShard, end_to_end, scaled


def _column_sizes(block: Block) -> list[Size]:
    return [size for layer in block.columns for size in layer.segments.values() if not isinstance(size, Whole)]


def shard_mlp(block: Block) -> str:
    inputs = block.rows[0].inputs
    if set(_column_sizes(block)) != {inputs}:  # Such as a gate and its values in one segment.
        raise CannotShard("its column layers' segments are not the inputs of its row layer")
    if set(block.module.parameters()) - {
        parameter for child in block.children(Linear) for parameter in child.parameters()
    }:
        raise CannotShard("it has more than linear layers")
    return f"{len(block.shard_linears())} of {channels(inputs)} channels"


def shard_moe(block: Block) -> str:
    """Each rank keeps some channels of every expert."""
    moe = block.module
    assert isinstance(moe, MixtureOfExperts)
    experts, width = moe.experts, moe.experts.width
    local = block.own(width, "channels in each expert")
    for name in ("gate_up_proj", "gate_up_proj_bias"):
        block.shard(experts, name, 1, *end_to_end([(width, local)] * len(experts.segments)))
    block.shard(experts, "down_proj", 2, local)
    block.shard(experts, "down_proj_bias", None)
    if moe.shared_experts:
        Block(f"{block.path}.shared_experts", moe.shared_experts, block.ranks).shard_linears()
    moe.forward = AllReduceMoE(moe.forward, block.ranks)  # type: ignore[method-assign]
    return f"{len(local)} of {width} channels of each"


def keep_experts(block: Block) -> str:
    return "whole on every rank, because they are not in a plain MixtureOfExperts"


def _shard_heads(block: Block, count: int, kv_count: int) -> tuple[range, range]:
    """The projections, QK-norms, sinks and output groups. Returns this rank's query heads and KV heads."""
    if not all(isinstance(size, tuple) and size[0] in (count, kv_count) for size in _column_sizes(block)):
        raise CannotShard("its column layers are not given in heads")
    query_heads = block.own(count, "attention heads")
    heads = {kv_count: block.own(kv_count, "KV heads", repeatable=True), count: query_heads}
    block.shard_linears(heads)
    for norm in block.children(Norm):
        if norm.weight.dim() == 2 and (run := heads.get(len(norm.weight))):
            block.shard(norm, "weight", 0, run)
            block.shard(norm, "bias", 0, run)
    for owner in (block.stateful[0], block.module):
        if hasattr(owner, "sinks"):
            block.shard(owner, "sinks", 0, query_heads)
    for grouped in block.children(GroupedLinear):
        groups = block.own(grouped.groups, "groups")
        block.shard(grouped, "weight", 0, scaled(groups, len(grouped.weight) // grouped.groups))
        grouped.groups = len(groups)
    return query_heads, heads[kv_count]


def _dense_shard(block: Block, spec: AttentionSpec) -> tuple[AttentionSpec, str]:
    across = {(channels(size),) for size in _column_sizes(block) if size != (1, channels(size))}
    full_width = type(block.module) is FullWidthNormedAttention
    if not full_width and any(tuple(norm.weight.shape) in across for norm in block.children(Norm)):
        raise CannotShard("a norm spans its heads")
    heads, kv_heads = _shard_heads(block, spec.heads, spec.kv_heads)
    if full_width:
        for norm, run in zip(block.children(Norm), (heads, kv_heads), strict=True):
            block.shard(norm, "weight", 0, scaled(run, spec.head_dim))
            norm.forward = AllReduceRMSNorm(norm, block.ranks)  # type: ignore[assignment]
    alibi = spec.alibi and spec.alibi[heads.start : heads.stop]
    description = f"{len(heads)} of {spec.heads} heads, on {len(kv_heads)} of {spec.kv_heads} KV heads"
    return replace(spec, heads=len(heads), kv_heads=len(kv_heads), alibi=alibi), description


def shard_dense(block: Block) -> str:
    layer = block.stateful[0]
    layer.spec, description = _dense_shard(block, layer.spec)
    return description


def shard_dense_variant(block: Block) -> str:
    layer = block.stateful[0]
    dense, description = _dense_shard(block, layer.spec.dense)
    layer.spec = replace(layer.spec, dense=dense)
    return description


def shard_qsa(block: Block) -> str:
    return f"{shard_dense_variant(block)}; the indexer, which all heads read, whole on every rank"


def shard_host_table(block: Block) -> str:
    """Ranks on one host share its memory, so each keeps some of the rows."""
    table, ranks = block.module, block.ranks
    assert isinstance(table, HostTable)
    rows = range(ranks.rank * table.rows // ranks.size, (ranks.rank + 1) * table.rows // ranks.size)
    block.shard(table, "weight", 0, rows)
    table.forward = AllReduceRows(table.forward, rows.start, ranks)  # type: ignore[method-assign]
    return f"{len(rows):,} of {table.rows:,} rows"


def shard_shared_kv(block: Block) -> str:
    """A shared-KV layer is sharded like the layer whose KV cache it reads, which comes earlier."""
    layer = block.stateful[0]
    assert isinstance(layer, SharedKVAttention)
    if layer.source.spec == layer.spec.dense:
        raise CannotShard("the layer whose KV cache it reads is")
    try:
        return shard_dense_variant(block)
    except CannotShard as reason:
        raise ModelingError(f"tensor_parallel cannot shard {block.path} like its KV cache: {reason}.") from reason


def _on_one_cache(local: int, count: int, indexer: bool) -> str:
    shared = "the cache and the indexer" if indexer else "the cache"
    return f"{local} of {count} heads; {shared}, which all heads read, whole on every rank"


def shard_latent(block: Block) -> str:
    """For MLA and compressed attention, whose heads all read one KV cache."""
    spec = block.stateful[0].spec
    heads = len(_shard_heads(block, spec.heads, spec.heads)[0])
    block.stateful[0].spec = replace(spec, heads=heads)
    return _on_one_cache(heads, spec.heads, spec.traits.has_indexer)


def shard_indexed(block: Block) -> str:
    spec = block.stateful[0].spec
    heads = len(_shard_heads(block, spec.latent.heads, spec.latent.heads)[0])
    block.stateful[0].spec = replace(spec, latent=replace(spec.latent, heads=heads))
    return _on_one_cache(heads, spec.latent.heads, indexer=True)


MOE_RULES = {MixtureOfExperts.forward: shard_moe, Experts.forward: keep_experts}
"""The MoE rules, by the `forward` that each is right for. They shard their whole module, and add its all-reduce."""
