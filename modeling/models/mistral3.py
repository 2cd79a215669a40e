"""Ministral 3 and Mistral Small 3, with Pixtral's vision tower."""

from modeling.models.ministral3 import MultimodalModel as Model

__all__ = ["Model"]
