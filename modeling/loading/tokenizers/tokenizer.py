"""A folder's tokenizer."""

import copy
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modeling.errors import ModelingError
from modeling.loading.source import Source
from modeling.user_files import read_json, refuse_lfs_pointer, text_encoding

VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
OTHER_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.jinja",
    "chat_template.json",
    "config.json",
)
MORE_TEMPLATES = "additional_chat_templates"


def has_tokenizer(source: Source) -> bool:
    return any(file in source for file in VOCABULARY_FILES)


def with_chat_files(tokenizer: Any, source: Source) -> Any:
    """`tokenizer`, or a copy with the chat template and EOS of a folder that has these but no vocabulary."""
    stored = source.json("tokenizer_config.json") if "tokenizer_config.json" in source else {}
    template, eos = stored.get("chat_template"), stored.get("eos_token")
    if "chat_template.jinja" in source:
        template = (path := source.fetch("chat_template.jinja")).read_text(text_encoding(path), "replace")
    eos = eos.get("content") if isinstance(eos, dict) else eos
    if tokenizer is None or not (template or eos):
        return tokenizer
    changed = copy.deepcopy(tokenizer)
    if isinstance(template, str):
        changed.chat_template = template
    if isinstance(eos, str):
        if eos not in tokenizer.get_vocab():
            raise ModelingError(f"{source} names the EOS token {eos!r}, but holds no vocabulary that has it.")
        changed.eos_token = eos
    return changed


def tokenize_alike(first: Any, second: Any) -> bool:
    """Whether two tokenizers have the same vocabulary, special tokens and chat template."""
    if first is None or second is None:
        return first is second
    settings = ("chat_template", "bos_token", "eos_token", "added_tokens_decoder")
    same_settings = all(getattr(first, name) == getattr(second, name) for name in settings)
    return (
        same_settings
        and first("a b")["input_ids"] == second("a b")["input_ids"]
        and first.get_vocab() == second.get_vocab()
    )


def load_tokenizer(source: Source, config: Any) -> Any:
    """A transformers tokenizer, or None if the folder has none."""
    if not (vocabularies := [file for file in VOCABULARY_FILES if file in source]):
        return None
    if vocabularies == ["vocab.json"] and "merges.txt" not in source:  # transformers would go on without them.
        raise source.lacks(f"The tokenizer of {source} has a vocab.json, but no merges.txt.")
    files = source.fetch_all(file for file in (*VOCABULARY_FILES, *OTHER_FILES) if file in source)
    source.fetch_folder(MORE_TEMPLATES)
    try:
        tokenizer = _build(source, files, config)
        tokenizer("a", verbose=False)  # Some settings are read only now.
    except Exception as error:  # tokenizers raises a bare Exception for a damaged file
        raise ModelingError(f"The tokenizer of {source} cannot be loaded: {_damage(files) or error}") from error
    tokenizer.name_or_path = str(source.folder)
    if "chat_template.json" in source and "image" not in str(tokenizer.chat_template):  # An older processor's file.
        tokenizer.image_chat_template = source.json("chat_template.json").get("chat_template")
        tokenizer.chat_template = tokenizer.chat_template or tokenizer.image_chat_template
    return tokenizer


def _build(source: Source, files: Sequence[Path], config: Any) -> Any:
    from transformers import AutoTokenizer, PreTrainedConfig, PreTrainedTokenizerFast

    if "chat_template.jinja" in source:  # Any text is a valid template.
        refuse_lfs_pointer(source.fetch("chat_template.jinja"))
    foreign = type(config) is PreTrainedConfig  # transformers does not know the family, so it would guess at the class.
    if foreign and "tokenizer.model" in source:
        from modeling.loading.tokenizers.remote import from_vocabulary_file

        return from_vocabulary_file(source, config)
    with _in_plain_utf8(source.folder, files) as folder:
        if foreign and "tokenizer.json" in source:
            return PreTrainedTokenizerFast.from_pretrained(folder, local_files_only=True)
        return AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, local_files_only=True)


@contextmanager
def _in_plain_utf8(folder: Path, files: Sequence[Path]) -> Iterator[Path]:
    """The folder, or a copy of `files` if one has a byte order mark, which transformers rejects or takes for text."""
    marked = [path for path in files if path.suffix != ".model" and text_encoding(path) != "utf-8"]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as plain:
        for path in files:
            content = path.read_text(text_encoding(path)).encode() if path in marked else path.read_bytes()
            Path(plain, path.name).write_bytes(content)
        if (folder / MORE_TEMPLATES).is_dir():
            shutil.copytree(folder / MORE_TEMPLATES, Path(plain, MORE_TEMPLATES))
        yield Path(plain)


def _damage(files: Sequence[Path]) -> str | None:
    """What is plainly wrong with one of the files. The errors of transformers do not say which it is."""
    for path in files:
        try:
            _check_file(path)
        except ModelingError as error:
            return str(error)
        except Exception as error:
            return f"{path}: {error}"
    return None


def _check_file(path: Path) -> None:
    from tokenizers import Tokenizer

    refuse_lfs_pointer(path)
    content = read_json(path) if path.suffix == ".json" else {}
    if path.name == "tokenizer.json":
        Tokenizer.from_str(path.read_text(text_encoding(path)))
    elif path.name == "tokenizer_config.json" and isinstance(length := content.get("model_max_length"), str):
        raise ModelingError(f"{path}: model_max_length must be a number, not {length!r}.")
