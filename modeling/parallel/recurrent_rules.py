"""The tensor-parallel sharding rules of recurrent layers. Each returns what it did, for `explain`."""

from dataclasses import replace

from modeling.layers.gated_delta_net import GatedDeltaNet
from modeling.layers.kda import KimiDeltaAttention
from modeling.layers.mamba2 import Mamba2Mixer
from modeling.layers.short_conv import ShortConv
from modeling.parallel.block import Block, CannotShard, end_to_end, scaled


def shard_gated_delta(block: Block) -> str:
    """The projection's outputs are [q k v z b a], however the checkpoint names its segments."""
    if not isinstance(net := block.module, GatedDeltaNet):
        raise CannotShard("it is not in a GatedDeltaNet")
    spec = net.recurrence.spec
    values = block.own(spec.value_heads, "value heads")
    keys = block.own(spec.key_heads, "key heads", repeatable=True)
    key = (spec.key_heads * spec.key_dim, scaled(keys, spec.key_dim))
    value, gate = (spec.value_heads * spec.value_dim, scaled(values, spec.value_dim)), (spec.value_heads, values)
    block.shard_outputs(net.in_proj, *end_to_end([key, key, value, value, gate, gate]))
    block.shard_inputs(value[1])
    block.shard(net, "conv_weight", 0, *end_to_end([key, key, value]))
    for name in ("dt_bias", "A_log"):
        block.shard(net, name, 0, values)
    net.widths = [len(net.conv_weight), len(value[1]), len(values), len(values)]
    net.recurrence.spec = replace(spec, key_heads=len(keys), value_heads=len(values))
    return f"{len(values)} of {spec.value_heads} value heads, on {len(keys)} of {spec.key_heads} key heads"


def shard_kda(block: Block) -> str:
    if not isinstance(net := block.module, KimiDeltaAttention):
        raise CannotShard("it is not in a KimiDeltaAttention")
    spec = net.recurrence.spec
    heads = block.own(spec.value_heads, "heads")
    channels = block.shard_linears({spec.value_heads: heads})
    block.shard(net, "conv_weight", 0, *end_to_end([(net.width, channels)] * 3))
    block.shard(net, "dt_bias", 0, channels)
    block.shard(net, "A_log", 2, heads)
    net.recurrence.spec = replace(spec, key_heads=len(heads), value_heads=len(heads))
    return f"{len(heads)} of {spec.value_heads} heads"


def shard_mamba2(block: Block) -> str:
    if not isinstance(mixer := block.module, Mamba2Mixer):
        raise CannotShard("it is not in a Mamba2Mixer")
    spec = mixer.ssm.spec
    if mixer.norm and spec.widths[0] % (mixer.norm_size * block.ranks.size):
        raise CannotShard("its gated norm spans the heads of several ranks")
    heads = block.own(spec.heads, "Mamba-2 heads")
    groups = block.own(spec.groups, "Mamba-2 groups", repeatable=True)
    inner, state = (spec.widths[0], scaled(heads, spec.head_dim)), (spec.widths[1], scaled(groups, spec.state_size))
    block.shard_outputs(mixer.in_proj, *end_to_end([inner, inner, state, state, (spec.heads, heads)]))
    block.shard_inputs(inner[1])
    for name in ("conv_weight", "conv_bias"):
        block.shard(mixer, name, 0, *end_to_end([inner, state, state]))
    for name in ("dt_bias", "A_log", "D"):
        block.shard(mixer, name, 0, heads)
    if mixer.norm:
        block.shard(mixer.norm, "weight", 0, inner[1])
    mixer.ssm.spec = replace(spec, heads=len(heads), groups=len(groups))
    return f"{len(heads)} of {spec.heads} heads, on {len(groups)} of {spec.groups} groups"


def shard_conv(block: Block) -> str:
    if not isinstance(conv := block.module, ShortConv):
        raise CannotShard("it is not in a ShortConv")
    spec = conv.convolution.spec
    channels = block.shard_linears()
    for name in ("conv_weight", "conv_bias"):
        block.shard(conv, name, 0, channels)
    conv.convolution.spec = replace(spec, channels=len(channels))
    return f"{len(channels)} of {spec.channels} channels"
