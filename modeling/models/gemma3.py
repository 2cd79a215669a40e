"""Gemma 3 with its vision tower."""

from modeling.models.gemma3_text import MultimodalModel as Model

__all__ = ["Model"]
