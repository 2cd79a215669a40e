"""Which tokenizer and chat template each row of a sweep uses."""

import copy
import functools
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from modeling.api.text.chat_template import render
from modeling.errors import ModelingError
from modeling.loading.config import parse_config
from modeling.loading.model_config import ModelConfig
from modeling.loading.source import Source
from modeling.loading.tokenizers.tokenizer import (
    OTHER_FILES,
    VOCABULARY_FILES,
    has_tokenizer,
    load_tokenizer,
    with_chat_files,
)
from modeling.loading.vision.processor import has_processor
from modeling.loading.weight_files import ADAPTER_CONFIG
from modeling.lora.base import Base


class _RunTokenizer(NamedTuple):
    source: Source
    tokenizer: Any
    digest: str


def config_of(source: Source) -> Any:
    config = ModelConfig.of_checkpoint(source)
    return parse_config(config.raw, config.origin, "auto")[1]


class RunTokenizers:
    """A checkpoint uses the tokenizer in its folder. What it lacks, it borrows from the first intact one of `folders`.

    In a chat the base takes the run's template too, so that both are scored on the same text.
    """

    def __init__(self, base: Base | None, folders: Sequence[Source], chat: bool) -> None:
        self.base = base
        self._base_folders = base.folders if base else ()
        self._base_source = base.folders[0] if base else None
        self._folders, self._chat = folders, chat

    def of(self, source: Source) -> tuple[Any, list[str]]:
        """The tokenizer, or None, and notes on what it borrowed."""
        tokenizer, of_run = self._load(source), self._run_tokenizer if self._may_borrow(source) else None
        if tokenizer is None and of_run:
            note = f"It has no tokenizer, so that of {of_run.source} was used."
            return with_chat_files(of_run.tokenizer, source), [note]
        if tokenizer is None:
            return with_chat_files(next(filter(None, map(self._load, self._base_folders)), None), source), []
        if not self._chat or not of_run or (tokenizer.chat_template and source is not self._base_source):
            return tokenizer, []
        run_tokenizer = of_run.tokenizer
        notes = [f"It was given the chat template of {of_run.source}."] * (
            tokenizer.chat_template != run_tokenizer.chat_template
        )
        if tokenizer.get_vocab() == run_tokenizer.get_vocab():
            return run_tokenizer, notes
        tokenizer = copy.copy(tokenizer)
        tokenizer.chat_template = run_tokenizer.chat_template
        return tokenizer, notes

    def fallback_fingerprint(self, source: Source) -> str | None:
        """Changes when what `source` may borrow does. It goes by content, so it outlives the lender's folder."""
        return self._run_tokenizer.digest if self._may_borrow(source) and self._run_tokenizer else None

    def processor_of(self, source: Source) -> Source | None:
        """The folder whose processor `source` uses. As with the template, the base takes the run's."""
        first = [source] if source is not self._base_source else []
        return next(filter(has_processor, (*first, *self._folders, *self._base_folders)), None)

    def _may_borrow(self, source: Source) -> bool:
        if not has_tokenizer(source):
            return True
        if not self._chat or source is self._base_source:
            return self._chat
        in_config = "tokenizer_config.json" in source and source.json("tokenizer_config.json").get("chat_template")
        return not (in_config or "chat_template.jinja" in source)

    def _load(self, source: Source) -> Any:
        model = (
            self._base_folders[-1]
            if self._base_source and (ADAPTER_CONFIG in source or "config.json" not in source)
            else source
        )
        if not has_tokenizer(source):
            return None
        return load_tokenizer(source, config_of(model) if "config.json" in model else None)

    @functools.cached_property
    def _run_tokenizer(self) -> _RunTokenizer | None:
        for source in self._folders:
            with suppress(ModelingError, OSError):
                if (tokenizer := self._load(source)) is not None and (tokenizer.chat_template or not self._chat):
                    if self._chat:
                        render(tokenizer, [{"role": "user", "content": "Is the template whole?"}])
                    files = (f for f in (*VOCABULARY_FILES, *OTHER_FILES) if f in source and f != "config.json")
                    content = b"\0".join(source.fetch(file).read_bytes() for file in files)
                    return _RunTokenizer(source, tokenizer, hashlib.sha256(content).hexdigest())
        return None
