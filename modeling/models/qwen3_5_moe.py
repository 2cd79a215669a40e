"""The text part of a multimodal Qwen3.5 with experts."""

from modeling.models.qwen3_5_moe_text import Model

__all__ = ["Model"]
