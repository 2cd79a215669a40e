"""The text part of a multimodal Gemma 4."""

from modeling.models.gemma4_text import Model

__all__ = ["Model"]
