"""From texts to token ids, with none of the offsets and masks that take half of a tokenizer's time."""

from typing import Any


def _only_hands_on(tokenizer: Any) -> bool:
    """Whether a call of `tokenizer` would just pass its texts to the `tokenizers` library, as that is set up now."""
    from transformers import PreTrainedTokenizerFast as Plain

    if any(getattr(type(tokenizer), name, None) is not getattr(Plain, name) for name in ("__call__", "_encode_plus")):
        return False
    backend = tokenizer.backend_tokenizer
    has_modes = hasattr(tokenizer, "_switch_to_input_mode")  # A call switches to the source language's tokens.
    same_splitting = backend.encode_special_tokens == tokenizer.split_special_tokens
    return same_splitting and not (backend.truncation or backend.padding or has_modes)


def tokenise(tokenizer: Any, texts: list[str], special_tokens: bool) -> list[list[int]]:
    """`tokenizer(texts, add_special_tokens=special_tokens)["input_ids"]`"""
    if not _only_hands_on(tokenizer):
        return tokenizer(texts, add_special_tokens=special_tokens, return_attention_mask=False, verbose=False)[
            "input_ids"
        ]
    encodings = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=special_tokens)
    return [encoding.ids for encoding in encodings]
