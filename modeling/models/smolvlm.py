"""SmolVLM2 is Idefics3 under another name."""

from modeling.models.idefics3 import Model

__all__ = ["Model"]
