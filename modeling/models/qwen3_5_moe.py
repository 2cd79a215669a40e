"""Qwen3.5 with experts, and its vision tower."""

from modeling.models.qwen3_5_moe_text import Model

__all__ = ["Model"]
