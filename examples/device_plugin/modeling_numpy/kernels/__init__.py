"""Kernels under the module and function names of `modeling.kernels.reference`. Any that are missing run in torch."""
