"""Chunked attention and shared KV on the CPU's kernels."""

from modeling.attention.backends.cpu.dense import Dense
from modeling.attention.backends.variants import ChunkedBackend, SharedKVBackend


class Chunked(ChunkedBackend):
    dense_class = Dense


class SharedKV(SharedKVBackend):
    dense_class = Dense
