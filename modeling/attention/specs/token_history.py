"""The ids of the tokens before each token, which hashed n-gram embeddings need."""

from dataclasses import dataclass
from typing import ClassVar

import torch

from modeling import checks
from modeling.attention.spec import Spec
from modeling.attention.state import StatePart


@dataclass(frozen=True)
class TokenHistorySpec(Spec):
    """Maps [tokens] ids to [tokens, length]: each token's id, then those before it, and -1 before a request's first."""

    kind: ClassVar[str] = "token_history"

    length: int

    def __post_init__(self) -> None:
        checks.integer("The length of an n-gram", self.length, least=2)

    def state(self) -> tuple[StatePart, ...]:
        return (StatePart("ids", (1,), dtype=torch.int32),)

    def describe(self) -> str:
        return f"the ids of the last {self.length} tokens"
