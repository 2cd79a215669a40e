"""What the names of peft's tensors say."""

import re

_WRAPPERS = re.compile(
    r"^((module|_orig_mod|pretrained_model)\.)*(base_model\.model\.)?|(?<=\.)(_orig_mod|base_layer)\."
)
# In a live model's state dict the adapter's name, usually "default", follows the kind of tensor.
_ROLE_ENDINGS = {
    "down": r"lora_A(\.[^.]+)?\.weight|lora_embedding_A(\.[^.]+)?",
    "up": r"lora_B(\.[^.]+)?\.weight|lora_embedding_B(\.[^.]+)?",
    "bias": r"lora_B(\.[^.]+)?\.bias",
    "magnitude": r"lora_magnitude_vector(\.[^.]+)?(\.weight)?",
    "tokens": r"token_adapter\.trainable_tokens_delta(\.[^.]+)?",
}
_ROLE_PATTERNS = [(role, re.compile(rf"(.+)\.(?:{ending})")) for role, ending in _ROLE_ENDINGS.items()]


def unwrapped(name: str) -> str:
    """A tensor's name as it is in the model that was trained, without the prefixes of wrappers."""
    return _WRAPPERS.sub("", name)


def role_of(name: str) -> tuple[str, str] | None:
    """The module that an `unwrapped` tensor adapts, and its role there. None for a whole weight."""
    return next(((match[1], role) for role, pattern in _ROLE_PATTERNS if (match := pattern.fullmatch(name))), None)


def weight_name(name: str) -> str | None:
    """The weight that a whole one replaces. None for the frozen original, which a live model holds too."""
    if re.search(r"\.(original_module|trainable_tokens_original)\.", name):
        return None
    return re.sub(r"\.modules_to_save(\.[^.]+(?=\.))?|\.token_adapter", "", name)
