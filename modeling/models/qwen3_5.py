"""Qwen3.5 with its vision tower."""

from modeling.models.qwen3_5_text import Model

__all__ = ["Model"]
