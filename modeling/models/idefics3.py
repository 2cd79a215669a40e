"""Idefics3 and the first SmolVLM: Llama, where each tile of an image takes the place of some tokens."""

from modeling.layers import CausalLM, Rename
from modeling.layers.towers import Tiles
from modeling.models import llama


class Model(llama.Model):
    vision_class = Tiles
    weight_rules = (Tiles.not_text(), Rename(r"^(model\.)?text_model\.", ""), *llama.Model.weight_rules)

    @classmethod
    def around(cls, text: type[CausalLM] | None) -> type[CausalLM] | None:
        return cls if text is llama.Model else None
