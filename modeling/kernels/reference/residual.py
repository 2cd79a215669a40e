"""Donation of residuals. No operation writes to a residual, on any device, unless its caller has donated it."""

from torch import Tensor


def donate(residual: Tensor) -> Tensor:
    """Promise not to read `residual` after passing it as one. A GEMM can then add into it, which saves a copy."""
    residual.donated = True  # type: ignore[attr-defined]
    return residual


def take_donated(residual: Tensor) -> bool:
    """Whether `residual` may be overwritten. The promise holds once: the result in its place is not donated."""
    return vars(residual).pop("donated", False)
