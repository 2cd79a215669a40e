"""Gemma 4 with its vision tower."""

from modeling.models.gemma4_text import MultimodalModel as Model

__all__ = ["Model"]
