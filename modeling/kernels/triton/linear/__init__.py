"""The fused linear layer in Triton, for plain and quantised weights. `dispatch` chooses among its kernels."""

from modeling.kernels.triton.linear.dispatch import linear, rounded_linear

__all__ = ["linear", "rounded_linear"]
