"""The tasks that score given text: perplexity, multiple choice and preference pairs."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from modeling.arrays import Array
from modeling.evaluation.data.examples import Example
from modeling.evaluation.metrics.metric import Record
from modeling.evaluation.tasks.encoding import Encoder, Span
from modeling.evaluation.tasks.task import Encoded, Task, as_continuation


class Likelihood(Task):
    """Scores the answer of each example, or each of its choices, as the sum over one or more spans."""

    def candidates(self, example: Example) -> Sequence[str]:
        return example.choices

    def endings(self, example: Example, eos: str = "") -> list[str]:
        """The candidates as they follow the plain context."""
        context = self.context(example)
        return [as_continuation(context, text) if context else text for text in self.candidates(example)]

    def plain_texts(self, example: Example) -> list[str]:
        context = self.context(example)
        return [context + ending for ending in ("", *self.endings(example))]

    def encode(self, encoder: Encoder, example: Example) -> list[list[Span]]:
        if self.chat:
            spans = encoder.replies(example, example.as_replies(self.candidates(example)))
        else:
            spans = encoder.continuations(example, self.endings(example, encoder.tokenizer.eos_token or ""))
        return [[span] for span in spans]

    def run(self, encoder: Encoder, batch: Sequence[Encoded]) -> Iterator[dict[int, Record]]:
        logprobs, records = iter(encoder.score([span for item in batch for span in self.spans(item, {})])), {}
        for item in batch:
            sums = np.array([sum(next(logprobs) for _ in spans) for spans in item.tokens])
            records[item.index] = self.scored(encoder, item.example, self.spans(item, {}), sums)
        yield records

    def spans(self, encoded: Encoded, stored: Record) -> list[Span]:
        return [span for spans in encoded.tokens for span in spans]

    @abstractmethod
    def scored(self, encoder: Encoder, example: Example, spans: Sequence[Span], logprobs: Array) -> Record:
        """An example's record, from the log-probability of each candidate."""


class AnswerPerplexity(Likelihood):
    kind = title = "perplexity"
    metrics = ("perplexity", "bits_per_byte")

    def candidates(self, example: Example) -> Sequence[str]:
        return example.answers[:1]

    def encode(self, encoder: Encoder, example: Example) -> list[list[Span]]:
        return [encoder.all_turns(example)] if self.options.turns == "all" else super().encode(encoder, example)

    def scored(self, encoder: Encoder, example: Example, spans: Sequence[Span], logprobs: Array) -> Record:
        """In a chat, the bytes are those of all that is scored, the template's markers among them."""
        tokens, answer = np.concatenate([span.continuation[span.mask] for span in spans]), example.answers[0]
        size = len((encoder.decode(tokens) if self.chat else answer).encode())
        return self._shown(example) | {"logprob": float(logprobs[0]), "tokens": len(tokens), "bytes": size or 1}

    def rank_key(self, record: Record) -> tuple[float, str]:
        bits = -record["logprob"] / math.log(2) / record["bytes"]
        return -bits, f"{bits:.2f} bits per byte"

    def _shown(self, example: Example) -> dict[str, Any]:
        return {"prompt": example.shown_prompt, "answer": example.answers[0]}

    def _scopes(self) -> set[str]:
        return super()._scopes() | ({"the perplexity of conversations, or their generation"} if self.chat else set())


class TextPerplexity(AnswerPerplexity):
    def encode(self, encoder: Encoder, example: Example) -> list[list[Span]]:
        return [encoder.windows(example.answers[0], self.options.window, self.options.stride)]

    def _shown(self, example: Example) -> dict[str, Any]:
        return {"text": example.answers[0]}

    def _scopes(self) -> set[str]:
        return {"the perplexity of whole texts"}


class Choice(Likelihood):
    kind, title = "choice", "multiple choice"
    metrics = ("accuracy", "accuracy_norm")

    def scored(self, encoder: Encoder, example: Example, spans: Sequence[Span], logprobs: Array) -> Record:
        choices, (answer,) = example.choices, example.answers
        likeliest = choices[logprobs.argmax()]
        likeliest_per_character = choices[(logprobs / list(map(len, choices))).argmax()]
        shares = np.exp(logprobs - np.logaddexp.reduce(logprobs))
        return {
            "prompt": example.shown_prompt,
            "choices": list(choices),
            "answer": answer,
            "prediction": likeliest,
            "correct": likeliest == answer,
            "prediction_norm": likeliest_per_character,
            "correct_norm": likeliest_per_character == answer,
            "answer_probability": float(shares[[choice == answer for choice in choices]].sum()),
            "logprobs": logprobs.tolist(),
        }

    def rank_key(self, record: Record) -> tuple[float, str]:
        probability = record["answer_probability"]
        return probability, f"chose “{record['prediction']}”\nP(answer) = {probability:.0%}"


class Preference(Likelihood):
    kind = title = "preference"
    metrics = ("accuracy", "margin")

    def endings(self, example: Example, eos: str = "") -> list[str]:
        """DPO adds no space, and closes each side with EOS."""
        return [text.removesuffix(eos) + eos for text in example.choices]

    def scored(self, encoder: Encoder, example: Example, spans: Sequence[Span], logprobs: Array) -> Record:
        (chosen, rejected), margin = example.choices, float(logprobs[0] - logprobs[1])
        shown = {"prompt": example.shown_prompt, "chosen": chosen, "rejected": rejected}
        return shown | {"correct": margin > 0, "margin": margin, "logprobs": logprobs.tolist()}

    def rank_key(self, record: Record) -> tuple[float, str]:
        return record["margin"], f"margin {record['margin']:+.2f}"
