"""Qwen Sparse Attention on the CPU's attention kernels. The indexer runs in torch."""

from modeling.attention.backends.cpu.dense import Dense
from modeling.attention.backends.qsa import QSABackend


class QSA(QSABackend):
    dense_class = Dense
