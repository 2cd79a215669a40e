"""The arguments of transformers that both `forward` and `generate` refuse."""

from collections.abc import Mapping
from typing import Any, NoReturn

from modeling.errors import ModelingError

_NO_CACHE = (
    "past_key_values are not implemented, and not needed: pass the whole sequence each time, or call score(pairs). "
    "Tokens that were seen before come from the prefix cache."
)
_UNIMPLEMENTED = {
    "past_key_values": _NO_CACHE,
    "cache": _NO_CACHE,  # Its name in later versions of transformers.
    "inputs_embeds": "inputs_embeds are not implemented. Pass input_ids.",
    "token_type_ids": "token_type_ids are not implemented. Call the tokenizer with return_token_type_ids=False.",
    **dict.fromkeys(
        ("pixel_values_videos", "video_grid_thw", "video_position_ids", "second_per_grid_ts"),
        "The inputs hold video, which is not implemented. Only text and images are.",
    ),
    **dict.fromkeys(
        ("input_features", "input_features_mask"),
        "The inputs hold audio, which is not implemented. Only text and images are.",
    ),
    "output_attentions": "output_attentions is not implemented: attention weights are never formed.",
}


class NoCache:
    """An output's `past_key_values`. Were it None, a loop that passes it back would silently lose its context."""

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else ModelingError(_NO_CACHE)

    def __getitem__(self, index: object) -> NoReturn:
        raise ModelingError(_NO_CACHE)


def cache_field(output_class: type, cache: NoCache | None) -> dict[str, Any]:
    """The keyword for `cache` in an output of transformers, whose later versions warn about the earlier name."""
    return {"cache" if "cache" in output_class.__dataclass_fields__ else "past_key_values": cache}  # type: ignore[attr-defined]


def refuse_unimplemented(options: Mapping[str, Any]) -> dict[str, Any]:
    """Raise for any argument that is not implemented, and return the others."""
    for name, reason in _UNIMPLEMENTED.items():
        if options.get(name) is not None and options[name] is not False:
            raise ModelingError(reason)
    return {name: value for name, value in options.items() if name not in _UNIMPLEMENTED}
