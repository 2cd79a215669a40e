"""Tensor parallelism: column-parallel layers lead to one row-parallel layer, whose outputs are all-reduced.

This file finds the blocks. How one is sharded is up to the `LayerKind` of its stateful layer, if it has one.
"""

from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

from modeling.attention.kinds import kind_of
from modeling.layers.ngram import HostTable
from modeling.parallel.all_reduce import AllReduceLinear
from modeling.parallel.block import Block, CannotShard
from modeling.parallel.process_group import Ranks
from modeling.parallel.rules import MOE_RULES, shard_host_table, shard_mlp
from modeling.plugins import imported


def apply_tensor_parallel(model: nn.Module, ranks: Ranks) -> list[str]:
    """Shard every block of `model`. Returns lines for `explain`."""
    return [f"{count} x {what}" for what, count in Counter(_visit(Block("", model, ranks))).items()]


def _visit(block: Block) -> Iterator[str]:
    if rule := MOE_RULES.get(type(block.module).forward):
        yield f"experts: {rule(block)}"
        return
    if isinstance(block.module, HostTable):
        yield f"table in host memory: {shard_host_table(block)}"
    if block.columns or block.rows or block.stateful:
        name = f"{block.stateful[0].spec.kind} layer" if block.stateful else type(block.module).__name__
        yield f"{name}: {_shard(block)}"
    for name, child in block.module.named_children():
        yield from _visit(Block(f"{block.path}.{name}".lstrip("."), child, block.ranks))


def _shard(block: Block) -> str:
    try:
        description = _rule(block)(block)
    except CannotShard as reason:
        return f"whole on every rank, because {reason}"
    block.rows[0].forward = AllReduceLinear(block.rows[0].forward, block.ranks)  # type: ignore[method-assign]
    return description


def _rule(block: Block) -> Callable[[Block], str]:
    if not block.columns or len(block.rows) != 1 or len(block.stateful) > 1:
        raise CannotShard("it does not lead from column layers to one row layer")
    if not block.stateful:
        return shard_mlp
    spec = block.stateful[0].spec
    kind = kind_of(spec)
    if kind.sharding is None or type(spec) is not kind.spec:
        raise CannotShard("nothing says how its state divides by heads")
    return imported(kind.sharding, f"The sharding rule of {spec.kind} layers")
