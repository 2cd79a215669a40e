"""LFM2 with experts."""

from modeling.models.lfm2 import MoEModel as Model

__all__ = ["Model"]
