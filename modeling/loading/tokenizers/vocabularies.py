"""A transformers tokenizer over a bare `tokenizer.model`, for folders whose own tokenizer class is remote code."""

import base64
import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

from transformers import PreTrainedTokenizer

GPT4_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
"""A rank file does not hold the pattern that cuts text into words. GLM-4 uses this one."""


class Vocabulary(Protocol):
    content: bytes
    pieces: list[str]
    named: dict[str, str]
    """The pieces that the file itself marks, as `bos_token` and so on."""

    def encode(self, text: str) -> list[int]: ...

    def decode(self, ids: list[int]) -> str: ...


class SentencePieces:
    def __init__(self, content: bytes) -> None:
        from sentencepiece import SentencePieceProcessor

        self.content, self._model = content, SentencePieceProcessor(model_proto=content)
        self.pieces = self._model.id_to_piece(list(range(self._model.get_piece_size())))
        ids = {name: getattr(self._model, f"{name}_id")() for name in ("unk", "bos", "eos", "pad")}
        self.named = {f"{name}_token": self.pieces[i] for name, i in ids.items() if i >= 0}

    def encode(self, text: str) -> list[int]:
        return self._model.encode(text)

    def decode(self, ids: list[int]) -> str:
        return self._model.decode(ids)


class RankedTokens:
    """tiktoken's format: a base64 token and its rank on each line."""

    def __init__(self, content: bytes) -> None:
        from tiktoken import Encoding

        lines = [line.split() for line in content.decode("utf-8-sig").splitlines() if line.strip()]
        ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in lines}
        if sorted(ranks.values()) != list(range(len(lines))) or any(bytes([b]) not in ranks for b in range(256)):
            raise ValueError("a rank file must number distinct tokens from 0 without gaps, and hold all 256 bytes")
        self.content, self.named = content, dict[str, str]()
        self.pieces = [token.decode("latin-1") for token in sorted(ranks, key=ranks.__getitem__)]
        self._encoding = Encoding("ranks", pat_str=GPT4_SPLIT, mergeable_ranks=ranks, special_tokens={})

    def encode(self, text: str) -> list[int]:
        return self._encoding.encode_ordinary(text)

    def decode(self, ids: list[int]) -> str:
        return self._encoding.decode(ids)


def read_vocabulary(path: Path) -> Vocabulary:
    if not (content := path.read_bytes()):
        raise ValueError(f"{path.name} is empty")
    is_ranks = re.match(rb"(\xef\xbb\xbf)?\s*[A-Za-z0-9+/=]+[ \t]+\d+\s", content)
    return RankedTokens(content) if is_ranks else SentencePieces(content)


class VocabularyTokenizer(PreTrainedTokenizer):
    """Text between special tokens goes to `vocabulary`. An input starts with the ids `prefix`, and never twice."""

    model_input_names = ("input_ids", "attention_mask")

    def __init__(self, vocabulary: Vocabulary, prefix: Sequence[int], **settings: Any) -> None:
        self.vocabulary, self.prefix = vocabulary, list(prefix)
        self._ids = {piece: i for i, piece in enumerate(vocabulary.pieces)}
        super().__init__(**settings)

    @property
    def vocab_size(self) -> int:
        return len(self._ids)

    def get_vocab(self) -> dict[str, int]:
        return self._ids | self.added_tokens_encoder

    def build_inputs_with_special_tokens(self, first: list[int], second: list[int] | None = None) -> list[int]:
        return ([] if first[: len(self.prefix)] == self.prefix else self.prefix) + first + (second or [])

    def save_vocabulary(self, save_directory: str, filename_prefix: str | None = None) -> tuple[str]:
        path = Path(save_directory, f"{filename_prefix}-tokenizer.model" if filename_prefix else "tokenizer.model")
        path.write_bytes(self.vocabulary.content)
        return (str(path),)

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        return self._decode(self.convert_tokens_to_ids(tokens))

    def _tokenize(self, text: str, **settings: Any) -> list[str]:
        return [self.vocabulary.pieces[i] for i in self.vocabulary.encode(text)]

    def _convert_token_to_id(self, token: str) -> int | None:
        return self._ids.get(token, self._ids.get(self.vocabulary.named.get("unk_token", "")))

    def _convert_id_to_token(self, index: int) -> str:
        return self.vocabulary.pieces[index] if index < self.vocab_size else ""

    def _decode(self, token_ids: int | list[int], skip_special_tokens: bool = False, **settings: Any) -> str:
        """Ids that only pad the model's embedding table have no text."""
        added, parts = self._added_tokens_decoder, []
        ids = [token_ids] if isinstance(token_ids, int) else token_ids
        ids = [
            i for i in ids if (not (skip_special_tokens and added[i].special) if i in added else i < self.vocab_size)
        ]
        for is_added, group in itertools.groupby(ids, added.__contains__):
            run = list(group)
            parts.append("".join(added[i].content for i in run) if is_added else self.vocabulary.decode(run))
        return "".join(parts)


class GlmTokenizer(VocabularyTokenizer):
    """ChatGLM2 and 3 call two markers `sop` and `eop`, which must not be found inside "philosophy" or "people".

    They are kept as `<sop>` and `<eop>`. The one place where chat templates write the bare name is after `[gMASK]`.
    """

    def prepare_for_tokenization(self, text: str, **settings: Any) -> tuple[str, dict[str, Any]]:
        return text.replace("[gMASK]sop", "[gMASK]<sop>"), settings
