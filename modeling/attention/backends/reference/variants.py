"""Chunked attention and shared KV in plain torch."""

from modeling.attention.backends.reference.dense import Dense
from modeling.attention.backends.variants import ChunkedBackend, SharedKVBackend


class Chunked(ChunkedBackend):
    dense_class = Dense


class SharedKV(SharedKVBackend):
    dense_class = Dense
