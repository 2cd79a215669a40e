"""Tensor, expert and data parallelism. A model is built for one GPU, and sharded before its weights are read."""

from modeling.parallel.block import Block, CannotShard

__all__ = ["Block", "CannotShard"]
