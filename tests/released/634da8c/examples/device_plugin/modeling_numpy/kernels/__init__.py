"""Twins of `modeling.kernels.reference`, under the same module and function names. The rest run in torch."""
