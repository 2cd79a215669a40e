"""The `flat_paged` backend."""

from modeling.attention.backends.flat_paged.backend import FlatPagedBackend

__all__ = ["FlatPagedBackend"]
