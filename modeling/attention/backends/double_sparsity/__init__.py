"""The `double_sparsity` backend."""

from modeling.attention.backends.double_sparsity.backend import DoubleSparsity

__all__ = ["DoubleSparsity"]
