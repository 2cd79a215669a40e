"""The warning for a device that cannot compute in a checkpoint's dtype."""

import warnings

import torch


def fall_back(dtype: torch.dtype, reason: str) -> tuple[torch.dtype, str]:
    """A `choose_dtype` result that the user is told about."""
    warnings.warn(f"Computing in {str(dtype).removeprefix('torch.')}, because {reason}.", stacklevel=2)
    return dtype, reason
