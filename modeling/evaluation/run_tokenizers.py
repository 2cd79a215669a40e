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


class _Lender(NamedTuple):
    source: Source
    tokenizer: Any
    digest: str


def config_of(source: Source) -> Any:
    return parse_config(source.json("config.json"), str(source.fetch("config.json")), "auto")[1]


class RunTokenizers:
    """A checkpoint uses its own. What it lacks comes from the run: from the first of `folders` that has it intact.

    In a chat the base takes the run's template too, so that both are scored on the same text.
    """

    def __init__(self, base: Source | None, folders: Sequence[Source], chat: bool) -> None:
        self._base, self._folders, self._chat = base, folders, chat

    def of(self, source: Source) -> tuple[Any, list[str]]:
        """The tokenizer, or None, and notes on what it borrowed."""
        own, lender = self._load(source), self._lender if self._may_borrow(source) else None
        if own is None and lender:
            note = f"It has no tokenizer, so that of {lender.source} was used."
            return with_chat_files(lender.tokenizer, source), [note]
        if own is None:
            return with_chat_files(self._base and self._load(self._base), source), []
        if not self._chat or not lender or (own.chat_template and source is not self._base):
            return own, []
        run = lender.tokenizer
        notes = [f"It was given the chat template of {lender.source}."] * (own.chat_template != run.chat_template)
        if own.get_vocab() == run.get_vocab():
            return run, notes
        own = copy.copy(own)
        own.chat_template = run.chat_template
        return own, notes

    def borrowed(self, source: Source) -> str | None:
        """Changes when what `source` may borrow does. It goes by content, so it outlives the lender's folder."""
        return self._lender.digest if self._may_borrow(source) and self._lender else None

    def processor_of(self, source: Source) -> Source | None:
        """The folder whose processor it uses. As with the template, the base takes the run's."""
        own = [source] if source is not self._base else []
        return next((one for one in (*own, *self._folders, self._base) if one and has_processor(one)), None)

    def _may_borrow(self, source: Source) -> bool:
        if not has_tokenizer(source):
            return True
        if not self._chat or source is self._base:
            return self._chat
        in_config = "tokenizer_config.json" in source and source.json("tokenizer_config.json").get("chat_template")
        return not (in_config or "chat_template.jinja" in source)

    def _load(self, source: Source) -> Any:
        model = self._base if self._base and (ADAPTER_CONFIG in source or "config.json" not in source) else source
        return (
            load_tokenizer(source, config_of(model) if "config.json" in model else None)
            if has_tokenizer(source)
            else None
        )

    @functools.cached_property
    def _lender(self) -> _Lender | None:
        for source in self._folders:
            with suppress(ModelingError, OSError):
                if (tokenizer := self._load(source)) is not None and (tokenizer.chat_template or not self._chat):
                    if self._chat:
                        render(tokenizer, [{"role": "user", "content": "Is the template whole?"}])
                    files = (f for f in (*VOCABULARY_FILES, *OTHER_FILES) if f in source and f != "config.json")
                    content = b"\0".join(source.fetch(file).read_bytes() for file in files)
                    return _Lender(source, tokenizer, hashlib.sha256(content).hexdigest())
        return None
