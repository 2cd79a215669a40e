"""Gemma 4 Unified: Gemma 4's language model, without per-layer embeddings or experts."""

from modeling.models.gemma4_text import Model

__all__ = ["Model"]
