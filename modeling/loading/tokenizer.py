"""A folder's tokenizer."""

from typing import Any

from modeling.errors import ModelingError
from modeling.loading.source import Source

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
OTHER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
)


def load_tokenizer(source: Source, config: Any) -> Any:
    """A transformers tokenizer, or None if the folder has none."""
    if not any(file in source for file in VOCABULARY_FILES):
        return None
    source.fetch_all(file for file in (*VOCABULARY_FILES, *OTHER_FILES) if file in source)
    try:
        tokenizer = _build(source, config)
        tokenizer("a", verbose=False)  # Some settings are read only now.
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        raise ModelingError(f"The tokenizer of {source} cannot be loaded: {error}") from error
    return tokenizer


def _build(source: Source, config: Any) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

    if type(config) is PreTrainedConfig:  # transformers does not know the family, so it would guess at the class.
        if "tokenizer.model" in source:
            from modeling.loading.remote_tokenizers import from_vocabulary_file

            return from_vocabulary_file(source, config)
        if "tokenizer.json" in source:
            return PreTrainedTokenizerFast.from_pretrained(source.folder, local_files_only=True)
    return AutoTokenizer.from_pretrained(source.folder, config=config, trust_remote_code=False, local_files_only=True)
