"""The text part of a multimodal Qwen3.5."""

from modeling.models.qwen3_5_text import Model

__all__ = ["Model"]
