"""The `flex` backend: dense attention under the user's `mask_mod` and `score_mod`."""

from modeling.attention.backends.flex.backend import FlexBackend

__all__ = ["FlexBackend"]
