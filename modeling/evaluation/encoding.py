"""From examples to token ids, as a trainer makes them. Whatever does not fit the model is refused here."""

import functools
import importlib.util
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from modeling.api.perplexity import checked_windows, windows
from modeling.api.scoring import Scored
from modeling.api.text import chat_template
from modeling.api.text.boundary import encode_pair, encode_text
from modeling.api.text.detokenizer import decode
from modeling.api.text.prompts import Prompts
from modeling.api.text.reasoning import reasoning_format
from modeling.arrays import Array, common_prefix
from modeling.engine.multimodal.encoder import usable
from modeling.errors import ModelingError
from modeling.evaluation.conversations import Turns
from modeling.evaluation.example_images import pictures
from modeling.evaluation.examples import Example
from modeling.evaluation.pictures import as_parts
from modeling.evaluation.task import Task, as_continuation, replies

WHAT = "the example"
_FIELDS = {"reasoning_content", "reasoning", "thinking", "tool_calls", "weight", "loss_weight"}
"""Those of a message that matter to its score."""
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


def has_generation_markers(template: object) -> bool:
    return re.search(r"\{%[-+]?\s*generation\s*[-+]?%}", str(template)) is not None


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
    """`check_cache` refuses a sequence of so many tokens if the KV cache cannot hold it."""

    def __init__(self, task: Task, prompts: Prompts, check_cache: Callable[[Array, int], None]) -> None:
        self._task, self._prompts, self._tokenizer, self._check_cache = task, prompts, prompts.tokenizer, check_cache
        self.notes: dict[str, None] = {}
        if shown := next((own for own in (*task.examples, *task.shots) if task.has_images and pictures(own)), None):
            with self.naming(shown):
                usable(prompts.image_encoder, WHAT)
        if task.chat and not self._tokenizer.chat_template:
            raise ModelingError(
                f"{task.origin} is read as chat, but the model's tokenizer has no chat template. Data with a prompt "
                "column can be read as plain text, with chat=False (--no-chat)."
            )
        chat_template.refuse_unread(self._tokenizer, task.variables)
        self._training_template = training_template(self._tokenizer) if task.all_turns else None
        self._template_words = set(re.findall(r"\w+", str(self._tokenizer.chat_template)))

    @contextmanager
    def naming(self, example: Example) -> Iterator[None]:
        try:
            yield
        except ModelingError as error:
            raise ModelingError(f"{self._task.origin}, {example.place}: {error}") from error

    def prepare(self, examples: Sequence[Example]) -> None:
        """Tokenise plain text in batches, which use every core."""
        task, texts = self._task, []
        for example in () if task.chat else examples:
            context = "" if task.whole_texts else task.context(example)
            endings = () if task.kind == "generate" else self._endings(example, context)
            texts += [context, *(context + ending for ending in endings)]
        self._prompts.forget()
        self._prompts.prepare_images(map(task.messages, examples) if task.has_images else ())
        self._prompts.prepare(text for text in texts if task.whole_texts or len(text) < 1 << 16)

    def prompt(self, example: Example, new_tokens: int) -> Array:
        """What an answer is generated from."""
        if self._task.chat:
            tokens = self._chat_ids(self._task.messages(example), example, add_generation_prompt=True)
        else:
            tokens = self._prompts.prompt(self._task.context(example), WHAT)
        self._prompts.fitting(tokens, WHAT)
        self._check_cache(tokens, min(new_tokens, self._prompts.context + 1 - len(tokens)))
        return tokens

    def spans(self, example: Example) -> list[list[Span]]:
        """For the answer, or for each choice: the spans whose scores add up to its own."""
        task = self._task
        if task.whole_texts:
            sizes = checked_windows(self._prompts.context, task.options.get("window"), task.options.get("stride"))
            found = [[_span(own) for own in windows(encode_text(self._prompts, example.answers[0], WHAT), *sizes)]]
        elif task.all_turns:
            found = [self._all_turns((*task.messages(example), *replies(example, example.answers[:1])[0]), example)]
        else:
            found = [[span] for span in _sharing_context(self._chat(example) if task.chat else self._plain(example))]
        for span in (span for spans in found for span in spans):
            tokens = np.concatenate([span.context, span.continuation[:-1]])
            self._check_cache(self._prompts.fitting(tokens, WHAT), 0)
        return found

    def _texts(self, example: Example) -> Sequence[str]:
        return example.answers[:1] if self._task.kind == "perplexity" else example.choices

    def _endings(self, example: Example, context: str) -> Sequence[str]:
        if self._task.kind == "preference":  # DPO adds no space, and closes each side with EOS.
            eos = self._tokenizer.eos_token or ""
            return [text.removesuffix(eos) + eos for text in example.choices]
        return [as_continuation(context, text) if context else text for text in self._texts(example)]

    def _plain(self, example: Example) -> list[Scored]:
        context = self._task.context(example)
        endings = self._endings(example, context)
        for ending in endings:
            self._prompts.refuse_oversized(context + ending, WHAT)
        return [encode_pair(self._prompts, context, ending, WHAT) for ending in endings]

    def _chat(self, example: Example) -> list[Scored]:
        return self._completions(self._task.messages(example), replies(example, self._texts(example)), example)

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
        end = reasoning_format(self._tokenizer).end
        if thoughts := [words for text in texts if end in text for words in _WORDS.findall(text.partition(end)[0])]:
            rendered = decode(self._tokenizer, self._prompts.token_ids(whole), special_tokens=True)
            if not all(words in rendered for words in thoughts):
                self.notes[_DROPPED.format(self._task.origin)] = None

    def _all_turns(self, messages: Turns, example: Example) -> list[Span]:
        if self._training_template:
            self.notes["The assistant's turns are those of TRL's training form of the chat template."] = None
        if self._tokenizer.is_fast and (
            self._training_template or has_generation_markers(self._tokenizer.chat_template)
        ):
            arguments = {"chat_template": self._training_template, **self._variables(example, messages)}
            return [_masked(*self._prompts.marked_messages(self._as_trained(messages), WHAT, **arguments))]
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
            self.notes[
                note + " With TRL installed, its training form is used." * (not importlib.util.find_spec("trl"))
            ] = None
        return [*apart, _masked(whole, mask)] if mask.any() else apart

    def _variables(self, example: Example, messages: Turns) -> dict[str, Any]:
        """The call's over the row's own. What the template would not read gets a note."""
        own = chat_template.take_template_variables({"chat_template_kwargs": example.variables})
        fields = {key for message in messages for key in message.keys() & _FIELDS if message[key] not in ("", [])}
        for name in (*chat_template.unread_variables(self._tokenizer, own), *sorted(fields - self._template_words)):
            self.notes[f"The chat template does not read {name}, which {self._task.origin} holds."] = None
        return own | self._task.variables

    def _chat_ids(self, messages: Turns, example: Example, add_generation_prompt: bool = False) -> Array:
        arguments = {"add_generation_prompt": add_generation_prompt, **self._variables(example, messages)}
        return self._prompts.messages(self._as_trained(messages), WHAT, **arguments)

    def _as_trained(self, messages: Turns) -> Turns:
        return as_parts(messages) if self._task.has_images else messages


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
