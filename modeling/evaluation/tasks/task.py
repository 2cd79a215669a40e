"""What all kinds of task share: examples, shots, and the options that turn them into prompts."""

import hashlib
import re
import string
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from modeling.api.text.chat_template import take_template_variables
from modeling.api.text.structured_output import checked_grammar
from modeling.errors import ModelingError
from modeling.evaluation.data.columns import CHAT_PARTS
from modeling.evaluation.data.conversations import Turns
from modeling.evaluation.data.examples import Example, Examples, read_examples
from modeling.evaluation.data.images import has_images, pictures, with_images
from modeling.evaluation.data.rows import SPLITS, Data
from modeling.evaluation.metrics.metric import Record
from modeling.options.evaluation import EvaluationOptions, GenerationKeywords, WindowKeywords
from modeling.options.sampling import CONSTRAINTS, ToolKeywords

if TYPE_CHECKING:
    from modeling.evaluation.tasks.encoding import Encoder, Span

_SCOPES = {
    "examples with a prompt": ("shots", "shots_from", "chat"),
    "examples with a prompt column": ("template",),
    "chat=True (--chat)": ("system", *ToolKeywords.__annotations__),
    "the perplexity of conversations": ("turns",),
    "the perplexity of whole texts": tuple(WindowKeywords.__annotations__),
    "generated answers": tuple(GenerationKeywords.__annotations__),
}
"""The options that apply only to some tasks."""
_CHANGE_NOTHING = {"shots": 0, "chat": False, "turns": "last", "stop": [], "chat_template_kwargs": {}}
_NOT_IN_RECORDS = ("shots_from", "scorer", "pass_at")
"""The shots count by their content, and the other two are applied to records that exist already."""


def as_continuation(context: str, answer: str) -> str:
    """The answer as it follows its context: after a space, unless either of them brings whitespace."""
    return answer if context[-1:].isspace() or answer[:1].isspace() else f" {answer}"


class Task(ABC):
    """Making a task checks all its examples and options, so that bad data is found before a model is loaded."""

    kind: ClassVar[str]
    title: ClassVar[str]
    metrics: Sequence[str]
    """The names of its metrics, apart from a scorer's. A sweep compares the first."""

    def __init__(self, data: Data, read: Examples, options: Mapping[str, Any], one_of_several: bool) -> None:
        self.origin, self.notes = read.origin, read.notes
        self.given = {name: value for name, value in options.items() if value is not None}
        """The options as the user wrote them."""
        self.has_messages = any(example.messages or example.replies for example in read.items)
        self.has_answers = all(example.answers for example in read.items)
        self.chat = self._is_chat(read)
        self.skipped_options = self._inapplicable_options()
        for name, reason in self.skipped_options.items():
            if not one_of_several:
                raise ModelingError(reason)
            del self.given[name]
            self.notes.append(reason)
        self.options = EvaluationOptions(**self.given)
        self.variables = take_template_variables(dict(self.given))
        self._check_options()

        shots, examples = self._split_off_shots(data, read.items)
        self.shots = with_images(map(self._templated, shots.items), shots.origin)
        self.examples = with_images(map(self._templated, examples[: self.options.limit]), self.origin)
        self.has_images = any(map(pictures, (*self.shots, *self.examples)))
        shown = {shot.content for shot in self.shots}
        if shown and (leaked := sum(example.content in shown for example in self.examples)):
            self.notes.append(f"{leaked} of the examples are also shots, so the model is shown their answers.")

    @abstractmethod
    def encode(self, encoder: "Encoder", example: Example) -> Any:
        """The token ids that `run` takes for an example. One that does not fit the model is refused."""

    @abstractmethod
    def run(self, encoder: "Encoder", encoded: Mapping[int, Any]) -> Iterator[tuple[Record, list["Span"]]]:
        """For each of the examples with these indices: its record, and the tokens that were scored or generated."""

    @abstractmethod
    def merit(self, record: Record) -> tuple[float, str]:
        """How well one example went, for the report: as a number that rises with it, and in words."""

    def plain_texts(self, example: Example) -> list[str]:
        """What `encode` tokenises outside a chat."""
        return [self.context(example)]

    def judged(self, records: list[Record]) -> list[Record]:
        """The records with whatever is computed from them without the model."""
        return records

    def doubts(self, records: Sequence[Record]) -> list[str]:
        """Notes on bad results that the settings, rather than the model, may be to blame for."""
        return []

    @property
    def fingerprint(self) -> str:
        """Equal for tasks that give equal records."""
        options = self.given | dict.fromkeys(self.given.keys() & CONSTRAINTS, self._grammar)
        settings = sorted((name, value) for name, value in options.items() if name not in _NOT_IN_RECORDS)
        return hashlib.sha256(ascii((self.kind, self.chat, settings, self.shots, self.examples)).encode()).hexdigest()

    def describe(self) -> str:
        manner = f", {len(self.shots)}-shot" * bool(self.shots) + ", chat template" * self.chat
        manner += ", every assistant turn" * (self.options.turns == "all")
        manner += f", {self.options.samples} samples each" * (self.options.samples > 1)
        return f"{self.title} on {len(self.examples):,} example(s) of {self.origin}{manner}"

    def context(self, example: Example) -> str:
        """The plain text before the example's answer."""
        shots = (shot.prompt + as_continuation(shot.prompt, shot.answers[0]) for shot in self.shots)
        return "\n\n".join([*shots, example.prompt])

    def messages(self, example: Example) -> Turns:
        """The conversation before the example's answer: one system message, the shots, and the example's turns."""
        system, turns = example.system_and_turns()
        shots = [(*shot.system_and_turns()[1], *shot.as_replies(shot.answers[:1])[0]) for shot in self.shots]
        if self.options.system is not None:
            system = ({"role": "system", "content": self.options.system},)
        return (*system, *(message for shot in shots for message in shot), *turns)

    def _scopes(self) -> set[str]:
        """The keys of `_SCOPES` whose options apply."""
        scopes = {"examples with a prompt"} | (set() if self.has_messages else {"examples with a prompt column"})
        return scopes | ({"chat=True (--chat)"} if self.chat else set())

    def _inapplicable_options(self) -> dict[str, str]:
        return {
            name: f"{name} applies only to {scope}, and {self.origin} is read as a {self.kind} task."
            for scope, names in _SCOPES.items()
            for name in names
            if scope not in self._scopes() and name in self.given and self.given[name] != _CHANGE_NOTHING.get(name)
        }

    def _is_chat(self, read: Examples) -> bool:
        """Alpaca rows with a system message or a history have no plain form, so they count as conversations."""
        columns = [key for part in CHAT_PARTS for key in read.parts[part]]
        alpaca = read.parts["prompt"][:1] == ["instruction"]
        needs_chat = "images" if any(map(has_images, read.items)) else "messages" * self.has_messages
        chat = self.given.get("chat", bool(needs_chat or (alpaca and columns)))
        if needs_chat and not chat:
            raise ModelingError(f"chat=False cannot hold: the {needs_chat} of {self.origin} need the chat template.")
        if not chat and columns:
            self.notes.append(f"{self.origin}: only with chat=True (--chat) are these used: {', '.join(columns)}.")
        elif not chat and alpaca and "chat" not in self.given:
            self.notes.append(f"{self.origin} is read as plain text. If it was trained as chat, pass --chat.")
        if "system" in self.given and any(example.system_and_turns()[0] for example in read.items):
            self.notes.append(f"system= takes the place of the system messages of {self.origin}.")
        return chat and not read.parts["text"]

    def _check_options(self) -> None:
        options = self.options
        self._grammar = checked_grammar(self.given)
        if options.turns == "all" and (options.shots or options.shots_from is not None):
            raise ModelingError('turns="all" cannot go with shots, whose answers would be scored too.')
        fields = set(re.findall(r"\{(\w+)}", options.template))
        if "prompt" not in fields or fields - {"prompt", "choices"}:
            raise ModelingError(f"The template {options.template!r} must hold {{prompt}}, and may hold {{choices}}.")

    def _split_off_shots(self, data: Data, examples: list[Example]) -> tuple[Examples, list[Example]]:
        """The shots, and the examples that are left to evaluate."""
        options, count = self.options, self.options.shots
        if options.shots_from is None:
            pool, examples = Examples(self.origin, self.kind, examples, [], {}), examples[count:]
        else:
            subset = options.subset if isinstance(data, str) and options.shots_from == data else None
            split = options.split if options.split in SPLITS else None
            reading = options.replace(task=self.kind, split=split, subset=subset, scorer=None)
            pool = read_examples(options.shots_from, reading, preferred_splits=("train", "dev"))
            self.notes += pool.notes
            if not self.chat and any(shot.messages or shot.images for shot in pool.items):
                raise ModelingError(
                    f"{pool.origin} holds messages or images, which serve as shots only with chat=True."
                )
            if pool.parts["text"]:
                raise ModelingError(f"{pool.origin} holds plain texts, which cannot serve as shots.")
            count = self.given.get("shots", len(pool.items))
        if count > len(pool.items) or not examples:
            raise ModelingError(
                f"{len(pool.items)} example(s) are too few for {count} shots and something to evaluate."
            )
        if not all(shot.answers for shot in pool.items[:count]):
            raise ModelingError(f"Shots need answers, and {self.origin} has none. Take them from another file.")
        return replace(pool, items=pool.items[:count]), examples

    def _templated(self, example: Example) -> Example:
        """The example with the template applied. If that lists the choices, their letters are what is scored."""
        template, letters = self.options.template, tuple(string.ascii_uppercase[: len(example.choices)])
        listed = "\n".join(f"{letter}. {choice}" for letter, choice in zip(letters, example.choices, strict=False))
        fields = {"{prompt}": example.prompt, "{choices}": listed}
        example = replace(example, prompt=re.sub(r"\{prompt}|\{choices}", lambda match: fields[match[0]], template))
        if "{choices}" not in template:
            return example
        if len(example.choices) > len(letters):
            raise ModelingError(f"{self.origin}, {example.place}: there are more choices than letters.")
        if not letters or example.replies or self.kind == "preference":
            raise ModelingError(f"The template lists {{choices}}, but {self.origin} has none.")
        return replace(example, choices=letters, answers=(letters[example.choices.index(example.answers[0])],))
