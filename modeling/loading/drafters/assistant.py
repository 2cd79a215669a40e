"""The config of a Gemma 4 assistant."""

from collections.abc import Mapping
from typing import Any

from modeling import checks
from modeling.errors import ModelingError
from modeling.layers import CausalLM
from modeling.loading.config import parse_config
from modeling.loading.drafters.head_config import check_target

ASSISTANT_TYPES = ("gemma4_assistant", "gemma4_unified_assistant")
_SIZES = {"backbone_hidden_size": 1536, "num_centroids": 2048, "centroid_intermediate_top_k": 32}
_FLAGS = {"use_ordered_embeddings": False, "tie_word_embeddings": True}


def assistant_config(raw: Mapping[str, Any], origin: str, target: CausalLM) -> Any:
    """Its `text_config`, with the other keys added."""
    from modeling.models import gemma4_text

    if not isinstance(target, gemma4_text.Model):
        raise ModelingError(f"{origin} is an assistant for a native Gemma 4 model, not for {target.config.model_type}.")
    if not isinstance(text := raw.get("text_config"), Mapping):
        raise ModelingError(f"{origin}: text_config must be an object.")
    _, config = parse_config({"model_type": "gemma4_text", **text}, origin)
    for name, size in _SIZES.items():
        setattr(config, name, checks.integer(f"{origin}: {name}", raw.get(name, size), 1))
    for name, flag in _FLAGS.items():
        setattr(config, name, checks.flag(f"{origin}: {name}", raw.get(name, flag)))
    check_target(config.backbone_hidden_size, config.vocab_size, origin, target)
    clusters = config.num_centroids
    if config.use_ordered_embeddings and (
        config.vocab_size % clusters or config.centroid_intermediate_top_k > clusters
    ):
        raise ModelingError(
            f"{origin}: num_centroids must divide the vocabulary, and cover centroid_intermediate_top_k."
        )
    return config
