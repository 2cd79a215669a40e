"""From examples to token ids, as a trainer makes them. Whatever does not fit the model is refused here."""

import functools
import importlib.util
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from modeling.api import scoring
from modeling.api.calls import run
from modeling.api.classification import refuse_classifiers
from modeling.api.language_model import LanguageModel, LockedModel, internals
from modeling.api.perplexity import checked_windows, windows
from modeling.api.scoring import Scored
from modeling.api.text import chat_template
from modeling.api.text.boundary import encode_pair, encode_text
from modeling.api.text.detokenizer import decode
from modeling.api.text.reasoning import reasoning_format
from modeling.arrays import Array, common_prefix, cumsum_from_zero
from modeling.engine.multimodal.encoder import usable
from modeling.errors import ModelingError
from modeling.evaluation.data.conversations import Turns
from modeling.evaluation.data.examples import Example
from modeling.evaluation.data.images import as_parts, images_of
from modeling.evaluation.spool import batched
from modeling.evaluation.tasks.task import Encoded, Task

WHAT = "the example"
_EXAMPLES_A_TOKENIZER_CALL = 256
_FIELDS = {"reasoning_content", "reasoning", "thinking", "tool_calls", "weight", "loss_weight"}
"""The keys of a message, beside role and content, that matter to its score."""
_WORDS = re.compile(r"\w+")
_DROPPED = (
    "The chat template drops the reasoning from the answers of {}, so it was not scored. A model that was trained on "
    "it will look bad here. If TRL trained with assistant_only_loss, which keeps it, pass --turns all."
)


class Span(NamedTuple):
    """`continuation` is scored after `context`: all of its tokens, or those that `mask` marks."""

    context: Array
    continuation: Array
    mask: Array | slice = slice(None)


def training_template(tokenizer: Any) -> str | None:
    """What TRL trains with under `assistant_only_loss` in place of a published template. It is not saved with a run."""
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, Mapping) else template
    return _trl_template(template) if template and importlib.util.find_spec("trl") else None


@functools.lru_cache(maxsize=8)
def _trl_template(template: str) -> str | None:
    try:
        from trl.chat_template_utils import get_training_chat_template

        return get_training_chat_template(SimpleNamespace(chat_template=template), require_prefix_preservation=False)
    except (ImportError, TypeError, ValueError):  # An older TRL, or a template that it does not know.
        return None


class Encoder:
    """Encodes the examples of one task for one model, and scores what it has encoded."""

    def __init__(self, task: Task, lm: LanguageModel, locked: LockedModel) -> None:
        self.lm, self.adapter, self.prompts = lm, locked.adapter, locked.prompts
        self.engine, self.requests = internals(lm).engine, locked.requests
        self.tokenizer = locked.prompts.need_tokenizer("Evaluation")
        self.task, self._check_cache = task, locked.check_cache
        self.notes: dict[str, None] = {}
        refuse_classifiers(self.engine, [self.prompts])
        if with_image := task.has_images and next(filter(images_of, chain(task.examples, task.shots)), None):
            with self.naming(with_image):
                usable(self.prompts.image_encoder, WHAT)
        if task.chat and not self.tokenizer.chat_template:
            raise ModelingError(
                f"{task.origin} is read as chat, but the model's tokenizer has no chat template. Data with a prompt "
                "column can be read as plain text, with chat=False (--no-chat)."
            )
        chat_template.refuse_unread(self.tokenizer, task.variables)
        scores_all_turns = task.options.turns == "all" and not task.generates
        self._training_template = training_template(self.tokenizer) if scores_all_turns else None
        self._template_words = set(re.findall(r"\w+", str(self.tokenizer.chat_template)))

    @contextmanager
    def naming(self, example: Example) -> Iterator[None]:
        try:
            yield
        except ModelingError as error:
            raise ModelingError(f"{self.task.origin}, {example.place}: {error}") from error

    def encode(self, examples: Iterable[tuple[int, Example]]) -> Iterator[Encoded]:
        """Examples come with their indices. Plain text is tokenised in batches, which use every core."""
        task = self.task
        for batch in map(dict, batched(examples, _EXAMPLES_A_TOKENIZER_CALL)):
            texts = () if task.chat else (text for example in batch.values() for text in task.plain_texts(example))
            self.prompts.forget()
            self.prompts.prepare_images(map(task.messages, batch.values()) if task.has_images else ())
            self.prompts.prepare(text for text in texts if len(text) < 1 << 16)
            for index, example in batch.items():
                with self.naming(example):
                    tokens = task.encode(self, example)
                yield Encoded(index, task.key(index), example, tokens)

    def decode(self, tokens: Array) -> str:
        return decode(self.tokenizer, self.prompts.token_ids(tokens), special_tokens=True)

    def score(self, spans: Sequence[Span]) -> list[float]:
        """The log-probability of each span."""
        if not spans:
            return []
        sequences = [Scored(np.concatenate(span[:2]), len(span.context), self.prompts.adapter) for span in spans]
        logprobs, _ = run(self.engine, scoring.token_logprobs(self.engine, sequences, self.prompts.images))
        starts = cumsum_from_zero(np.array([len(span.continuation) for span in spans]))[:-1]
        for span, start in zip(spans, starts.tolist(), strict=True):
            if not isinstance(span.mask, slice):
                logprobs[start : start + len(span.continuation)][~span.mask] = 0
        return np.add.reduceat(logprobs, starts, dtype=np.float64).tolist()

    def prompt(self, example: Example, new_tokens: int) -> Array:
        """What an answer is generated from."""
        if self.task.chat:
            tokens = self._chat_ids(self.task.messages(example), example, add_generation_prompt=True)
        else:
            tokens = self.prompts.prompt(self.task.context(example), WHAT)
        self.prompts.fitting(tokens, WHAT)
        self._check_cache(tokens, min(new_tokens, self.prompts.context + 1 - len(tokens)))
        return tokens

    def windows(self, text: str, window: int | None, stride: int | None) -> list[Span]:
        sizes = checked_windows(self.prompts.context, window, stride)
        return self._fitting(map(_span, windows(encode_text(self.prompts, text, WHAT), *sizes)))

    def continuations(self, example: Example, endings: Sequence[str]) -> list[Span]:
        """Each of `endings` after the example's plain context."""
        context = self.task.context(example)
        for ending in endings:
            self.prompts.refuse_oversized(context + ending, WHAT)
        return self._fitting(_sharing_context([encode_pair(self.prompts, context, ending, WHAT) for ending in endings]))

    def replies(self, example: Example, replies: Sequence[Turns]) -> list[Span]:
        """Each of `replies` after the example's conversation."""
        return self._fitting(_sharing_context(self._completions(self.task.messages(example), replies, example)))

    def all_turns(self, example: Example) -> list[Span]:
        """Every turn of the assistant."""
        messages = (*self.task.messages(example), *example.as_replies(example.answers[:1])[0])
        return self._fitting(self._assistant_spans(messages, example))

    def _fitting(self, spans: Iterable[Span]) -> list[Span]:
        """Without images, all fit if the longest does."""
        spans = list(spans)
        longest = sorted(spans, key=lambda span: len(span.context) + len(span.continuation))[-1:]
        for span in spans if self.prompts.images else longest:
            self._check_cache(self.prompts.fitting(np.concatenate([span.context, span.continuation[:-1]]), WHAT), 0)
        return spans

    def _completions(self, prompt: Turns, endings: Sequence[Turns], example: Example) -> list[Scored]:
        """Each whole conversation as the template renders it, scored from where it leaves the generation prompt."""
        head, sequences = self._chat_ids(prompt, example, add_generation_prompt=True), []
        for ending in endings:
            whole = self._chat_ids((*prompt, *ending), example)
            if not 0 < (start := common_prefix(head, whole)) < len(whole):
                raise ModelingError("the chat template renders no answer after the prompt.")
            sequences.append(Scored(whole, start))
            self._note_dropped_text(ending, whole)
        return sequences

    def _note_dropped_text(self, ending: Turns, whole: Array) -> None:
        """Some templates, such as DeepSeek-R1's, strip the reasoning even of the last turn."""
        texts = (m["content"] for m in ending if m["role"] == "assistant" and isinstance(m.get("content"), str))
        end = reasoning_format(self.tokenizer).end
        if thoughts := [words for text in texts if end in text for words in _WORDS.findall(text.partition(end)[0])]:
            rendered = self.decode(whole)
            if not all(words in rendered for words in thoughts):
                self.notes[_DROPPED.format(self.task.origin)] = None

    def _assistant_spans(self, messages: Turns, example: Example) -> list[Span]:
        if self._training_template:
            self.notes["The assistant's turns are those of TRL's training form of the chat template."] = None
        has_markers = re.search(r"\{%[-+]?\s*generation\s*[-+]?%}", str(self.tokenizer.chat_template))
        if self.tokenizer.is_fast and (self._training_template or has_markers):
            arguments = {"chat_template": self._training_template, **self._variables(example, messages)}
            return [_masked(*self.prompts.marked_messages(self._as_trained(messages), WHAT, **arguments))]
        whole, apart = self._chat_ids(messages, example), []
        mask = np.zeros(len(whole), bool)
        for index in (i for i, message in enumerate(messages) if i and message["role"] == "assistant"):
            ((tokens, start, _),) = self._completions(messages[:index], [messages[index : index + 1]], example)
            if common_prefix(tokens, whole) == len(tokens):
                mask[start : len(tokens)] = True
            else:
                apart.append(_span(Scored(tokens, start)))
        if apart:
            note = "The chat template rewrites earlier turns, so each was scored as it is rendered when it is the last."
            advice = "" if importlib.util.find_spec("trl") else " With TRL installed, its training form is used."
            self.notes[note + advice] = None
        return [*apart, _masked(whole, mask)] if mask.any() else apart

    def _variables(self, example: Example, messages: Turns) -> dict[str, Any]:
        """The template's variables: the call's override the row's. What the template would not read gets a note."""
        of_row = chat_template.take_template_variables({"chat_template_kwargs": example.variables})
        fields = {key for message in messages for key in message.keys() & _FIELDS if message[key] not in ("", [])}
        for name in (*chat_template.unread_variables(self.tokenizer, of_row), *sorted(fields - self._template_words)):
            self.notes[f"The chat template does not read {name}, which {self.task.origin} holds."] = None
        return of_row | self.task.variables

    def _chat_ids(self, messages: Turns, example: Example, add_generation_prompt: bool = False) -> Array:
        arguments = {"add_generation_prompt": add_generation_prompt, **self._variables(example, messages)}
        return self.prompts.messages(self._as_trained(messages), WHAT, **arguments)

    def _as_trained(self, messages: Turns) -> Turns:
        return as_parts(messages) if self.task.has_images else messages


def _span(sequence: Scored) -> Span:
    return Span(sequence.tokens[: sequence.start], sequence.tokens[sequence.start :])


def _sharing_context(sequences: Sequence[Scored]) -> list[Span]:
    """All examples are held at once, so the choices of one keep a single copy of their context."""
    first = sequences[0].tokens
    return [
        Span((first if common_prefix(first, tokens) >= start else tokens)[:start], tokens[start:].copy())
        for tokens, start, _ in sequences
    ]


def _masked(tokens: Array, mask: Array) -> Span:
    if not len(marked := np.flatnonzero(mask[1:]) + 1):
        raise ModelingError("the chat template marks no token as the assistant's.")
    start, end = marked[0], marked[-1] + 1
    return Span(tokens[:start], tokens[start:end], mask[start:end])
