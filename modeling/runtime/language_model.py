"""The object that `from_pretrained` returns."""

import copy
import gc
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Self, Unpack, cast

import torch

from modeling.errors import ModelingError, unknown
from modeling.layers import CausalLM
from modeling.loading.generation import token_ids
from modeling.runtime import completion, scoring
from modeling.runtime.completion import Completion, CompletionOptions
from modeling.runtime.engine import Engine
from modeling.runtime.forward import forward
from modeling.runtime.generate import generate
from modeling.runtime.padded import unpad
from modeling.runtime.prompts import Messages, Prompt, Prompts, as_list, is_messages
from modeling.runtime.scheduler import Stats
from modeling.runtime.scoring import Score


class LanguageModel:
    """A loaded model with its cache. Make one with `from_pretrained` or `from_config`. Any thread may call it."""

    def __init__(
        self, engine: Engine, tokenizer: Any, generation: Mapping[str, Any], dtype: torch.dtype, report: str
    ) -> None:
        self.config = engine.model.config
        self.device, self.dtype = engine.device.torch, dtype
        self._open_engine: Engine | None = engine
        self._prompts = Prompts(tokenizer, engine.model.vocab_size, engine.context)
        self._generation, self._report, self._stats = generation, report, engine.stats

    @property
    def _engine(self) -> Engine:
        if self._open_engine is None:
            raise ModelingError("This model has been closed.")
        return self._open_engine

    @property
    def model(self) -> CausalLM:
        return self._engine.model

    @property
    def tokenizer(self) -> Any:
        """A transformers tokenizer, or None if the folder has none. It may be replaced."""
        return self._prompts.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._prompts.tokenizer = tokenizer

    @property
    def stats(self) -> Stats:
        """The counts as they stand now."""
        return copy.copy(self._stats)

    def explain(self) -> str:
        """What was loaded, what runs each group of layers, why, and in how much memory."""
        return self._report

    def __call__(
        self,
        input_ids: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        labels: torch.Tensor | None = None,
        **options: Any,
    ) -> Any:
        """`.logits` and `.loss`, shaped as in transformers."""
        for name in options:
            raise unknown("argument", name, ["input_ids", "attention_mask", "labels"])
        return forward(self._engine, unpad(self._prompts, input_ids, attention_mask), labels, self.dtype)

    def generate(self, input_ids: torch.Tensor, attention_mask: torch.Tensor | None = None, **options: Any) -> Any:
        """Prompt plus output, as in transformers, following generation_config.json."""
        return generate(self._engine, unpad(self._prompts, input_ids, attention_mask), self._generation, options)

    def complete(self, prompts: Sequence[Prompt], **options: Unpack[CompletionOptions]) -> list[Completion]:
        """Continue each prompt, given as text or ids. Greedy unless `temperature` is set."""
        encoded = [self._prompts.prompt(prompt, f"prompt {i}") for i, prompt in enumerate(as_list(prompts, "prompts"))]
        return completion.complete(self._engine, self.tokenizer, self._requests(encoded, options))

    def chat(self, messages: Messages, **options: Unpack[CompletionOptions]) -> Completion:
        """The assistant's next message, through the chat template."""
        return self.complete([self._prompts.conversation(messages)], **options)[0]

    def stream(self, prompt: Prompt | Messages, **options: Unpack[CompletionOptions]) -> Generator[str, None, None]:
        """Pieces of text as they come. Dropping the generator ends the request."""
        if is_messages(prompt):
            tokens = self._prompts.conversation(cast(Messages, prompt))
        else:
            tokens = self._prompts.prompt(cast(Prompt, prompt), "the prompt")
        return completion.stream(self._engine, self._requests([tokens], options, stream=True)[0])

    def score(self, pairs: Sequence[tuple[Prompt, Prompt]], **options: Any) -> list[Score]:
        """The log-probability of each (context, continuation), given as text or ids."""
        for name in options:
            raise unknown("option", name, [])
        sequences = []
        for index, pair in enumerate(as_list(pairs, "pairs")):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise ModelingError(f"pair {index} must be (context, continuation), not {pair!r:.60}.")
            sequences.append(scoring.encode_pair(self._prompts, pair[0], pair[1], f"pair {index}"))
        return scoring.score(self._engine, sequences)

    def close(self) -> None:
        """Return the memory of the weights, the cache and the graphs. The model cannot be used afterwards."""
        if engine := self._open_engine:
            engine.close()
            self._open_engine = None
            gc.collect()
            engine.device.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _requests(self, encoded: Sequence[Any], options: Mapping[str, Any], stream: bool = False) -> list[Any]:
        eos = token_ids(self._generation["eos_token_id"], "eos_token_id")
        return completion.make_requests(self._prompts, encoded, eos, options, stream)
