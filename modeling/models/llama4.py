"""The text part of a multimodal Llama 4."""

from modeling.models.llama4_text import Model

__all__ = ["Model"]
