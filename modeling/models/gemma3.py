"""The text part of a multimodal Gemma3."""

from modeling.layers import Drop, Rename
from modeling.models import gemma3_text


class Model(gemma3_text.Model):
    weight_rules = (
        Drop(r"^(model\.)?(vision_tower|multi_modal_projector)\."),
        Rename(r"^(model\.)?language_model\.", ""),
        *gemma3_text.Model.weight_rules,
    )
