"""The text part of a Gemma 4 with no vision or audio tower."""

from modeling.models.gemma4_text import Model

__all__ = ["Model"]
