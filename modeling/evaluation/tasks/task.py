"""What all kinds of task share: examples, shots, and the options that turn them into prompts."""

import copy
import hashlib
import importlib.util
import json
import os
import re
import string
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib import metadata
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self

import numpy as np

from modeling.api.text.chat_template import take_template_variables
from modeling.api.text.structured_output import checked_grammar
from modeling.arrays import Array
from modeling.errors import ModelingError, unknown
from modeling.evaluation.data.cells import is_empty, json_safe
from modeling.evaluation.data.columns import CHAT_PARTS, column_key
from modeling.evaluation.data.conversations import Turns
from modeling.evaluation.data.examples import Example, Examples
from modeling.evaluation.data.images import has_images, images_of, with_images
from modeling.evaluation.metrics.metric import Metrics, Record, aggregate
from modeling.evaluation.spool import spooled
from modeling.evaluation.store import digest
from modeling.options.evaluation import EvaluationOptions, GenerationKeywords, WindowKeywords
from modeling.options.sampling import ToolKeywords

if TYPE_CHECKING:
    from modeling.evaluation.tasks.encoding import Encoder, Span

_SCOPES = {
    "examples with a prompt": ("shots", "shots_from", "chat"),
    "examples with a prompt column": ("template",),
    "chat=True (--chat)": ("system", *ToolKeywords.__annotations__),
    "the perplexity of conversations, or their generation": ("turns",),
    "the perplexity of whole texts": tuple(WindowKeywords.__annotations__),
    "generated answers": tuple(GenerationKeywords.__annotations__),
}
"""The options that apply only to some tasks."""
_CHANGE_NOTHING = {"shots": 0, "chat": False, "turns": "last", "stop": [], "chat_template_kwargs": {}}
TRIAL_EXAMPLES = 8


def as_continuation(context: str, answer: str) -> str:
    """The answer as it follows its context: after a space, unless either of them brings whitespace."""
    return answer if context[-1:].isspace() or answer[:1].isspace() else f" {answer}"


def _keys_of(examples: Sequence[Example]) -> Array:
    """[examples, 20] bytes: a digest of each one's content, and how many equal examples come before it."""
    digests = (hashlib.blake2b(example.content.encode(), digest_size=16).digest() for example in examples)
    contents = np.fromiter(digests, "V16", len(examples))
    order = np.argsort(contents, kind="stable")
    repeats = np.empty(len(order), "<u4")
    repeats[order] = np.arange(len(order)) - np.searchsorted(contents[order], contents[order])
    return np.concatenate([part.view(np.uint8).reshape(len(order), -1) for part in (contents, repeats)], 1)


def _group(example: Example, column: str) -> Any:
    """A cell as a key. pandas holds integers as floats where some are missing."""
    cell = next((cell for name, cell in example.row.items() if column_key(name) == column_key(column)), None)
    if is_empty(cell := json_safe(cell)):
        return None
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    if isinstance(cell, float) and cell.is_integer():
        return int(cell)
    return cell.strip() if isinstance(cell, str) else cell


class Encoded(NamedTuple):
    """An example with its index, its key in the store, and what its task's `encode` made of it."""

    index: int  # type: ignore[assignment]
    key: bytes
    example: Example
    tokens: Any


class Task(ABC):
    """Making a task checks all its examples and options, so that bad data is found before a model is loaded."""

    kind: ClassVar[str]
    title: ClassVar[str]
    generates: ClassVar[bool] = False
    has_open_metrics = False
    """Whether some metrics are named only once there are records."""
    batch_sizes: ClassVar[tuple[int, int]] = (16, 512)
    """The examples that are in flight at a time, on a CPU and on an accelerator."""
    metrics: Sequence[str]
    """The names of its metrics, apart from a scorer's. A sweep compares the first."""

    def __init__(
        self, read: Examples, shots: Examples | None, options: Mapping[str, Any], one_of_several: bool
    ) -> None:
        self.origin, self._notes = read.origin, read.notes + (shots.notes if shots else [])
        self.given = {name: value for name, value in options.items() if value is not None}
        """The options as the user wrote them."""
        self.has_messages = any(example.messages or example.replies for example in read.items)
        self.has_answers = all(example.answers for example in read.items)
        self._chat_columns = [key for part in CHAT_PARTS for key in read.parts[part]]
        self.chat, self.detects_chat = self._prompt_format(read, shots)
        """With `detects_chat`, `chat` is False until a model has shown which prompt format it was trained in."""
        self._read_columns = {key for keys in read.parts.values() for key in keys}
        self.skipped_options = self._inapplicable_options() | self._missing_group(read)
        for name, reason in self.skipped_options.items():
            if not one_of_several:
                raise ModelingError(reason)
            del self.given[name]
            self._notes.append(reason)
        self.options = EvaluationOptions(**self.given)
        self.variables = take_template_variables(dict(self.given))
        self._check_options()

        shots, examples = self._split_off_shots(read, shots if "shots_from" in self.given else None)
        self.shots = list(self._prepared(shots.items, shots.origin, any(map(has_images, shots.items))))
        self.has_images = any(map(has_images, read.items))
        self.examples = spooled(self._prepared(self._selected(examples), self.origin, self.has_images))
        self.has_images = any(map(images_of, chain(self.shots, self.examples if self.has_images else ())))
        self._keys = _keys_of(self.examples)
        shown = {shot.content for shot in self.shots}
        if shown and (leaked := sum(example.content in shown for example in self.examples)):
            self._notes.append(f"{leaked} of the examples are also shots, so the model is shown their answers.")
        self._check_examples()

    @abstractmethod
    def encode(self, encoder: "Encoder", example: Example) -> Any:
        """The token ids that `run` takes for an example. One that does not fit the model is refused."""

    @abstractmethod
    def run(self, encoder: "Encoder", batch: Sequence[Encoded]) -> Iterator[dict[int, Record]]:
        """Yields what is to be stored of the examples, by index, as they finish."""

    @abstractmethod
    def spans(self, encoded: Encoded, stored: Record) -> list["Span"]:
        """The tokens that were scored or generated, which is where drift is measured."""

    @abstractmethod
    def rank_key(self, record: Record) -> tuple[float, str]:
        """How well one example went, for the report: as a number that rises with it, and in any words."""

    def input_ids(self, encoded: Encoded) -> Array:
        """A sequence that the model reads for an example, to measure its speed on."""
        span = self.spans(encoded, {})[0]
        return np.concatenate([span.context, span.continuation[:-1]])

    def has_spans(self, stored: Record) -> bool:
        return True

    def plain_texts(self, example: Example) -> list[str]:
        """What `encode` tokenises outside a chat."""
        return [self.context(example)]

    def record(self, example: Example, stored: Record) -> Record:
        """An example's record, from what `run` stored."""
        return stored

    def row_fields(self, example: Example) -> dict[str, Any]:
        """What a record takes from the data's row: the columns that the task does not read, and its group."""
        other = {name: cell for name, cell in example.row.items() if column_key(name) not in self._read_columns}
        fields = {"row": json_safe(other)} | ({"turn": example.turn} if example.turn else {})
        return fields | ({"group": _group(example, self.options.group_by)} if self.options.group_by else {})

    def aggregate(self, records: Sequence[Record]) -> Metrics:
        """The first metric is the one that a sweep compares by default."""
        of_judge = [name for name in ("judge", "win_rate") if name in records[0]]
        scores = dict.fromkeys(name for record in records for name in record.get("scores", ()))
        return aggregate([*of_judge, *scores, *self.metrics, *["drift"] * ("kl" in records[0])], records)

    def scored_records(self, records: Sequence[Record]) -> Sequence[Record]:
        """The records with the values of the user's scorer, and with votes among samples."""
        return records

    def diagnostics(self, records: Sequence[Record]) -> list[str]:
        """Notes on bad results that the settings, rather than the model, may be to blame for."""
        return []

    def key(self, index: int) -> bytes:
        """An example's key in the store. It goes by the content, so other rows may come and go."""
        return self._keys[index].tobytes()

    @property
    def data_key(self) -> str:
        return hashlib.blake2b(self._keys.tobytes()).hexdigest()

    @property
    def settings(self) -> str:
        """Equal for tasks that store equal records of an example."""
        return digest(self._settings())

    @property
    def notes(self) -> list[str]:
        unused = f"{self.origin}: only with chat=True (--chat) are these used: {', '.join(self._chat_columns)}."
        return self._notes + [unused] * bool(self._chat_columns and not (self.chat or self.detects_chat))

    def with_chat(self, chat: bool) -> Self:
        """The task with its format settled as the model showed it."""
        task = copy.copy(self)
        task.chat, task.detects_chat = chat, False
        if chat:
            task._notes = [
                *self._notes,
                "The model answers in its chat template, so that was used. --no-chat does not.",
            ]
        return task

    def subset(self, indices: Sequence[int]) -> Self:
        task = copy.copy(self)
        task.examples, task._keys = spooled(self.examples[index] for index in indices), self._keys[indices]
        return task

    def portable(self, indices: Sequence[int], with_scorer: bool = False) -> Self:
        """A subset for another process to compute. What only scoring needs is left out, as it may not pickle."""
        task, scorer = copy.copy(self), self.options.scorer if with_scorer else None
        task.examples = [self.examples[index] if scorer else replace(self.examples[index], row={}) for index in indices]
        task.shots, task._keys = [replace(shot, row={}) for shot in self.shots], self._keys[list(indices)]
        dropped = {"scorer": scorer, "judge": None, "shots_from": None}
        task.options, task.given = (
            self.options.replace(**dropped),
            self.given | {n: dropped[n] for n in dropped if n in self.given},
        )
        return task

    def trial(self, chat: bool) -> Self:
        """The first examples in one format, to try a model on. They go without shots, which would teach it any."""
        task = self.with_chat(chat)
        task.shots, task.examples = [], self.examples[:TRIAL_EXAMPLES]
        return task

    @property
    def trial_key(self) -> str:
        return digest(self.trial(False).settings, self._keys[:TRIAL_EXAMPLES].tolist(), self.options.extract)

    def shown_options(self) -> dict[str, Any]:
        """The options that were given, and the defaults that depend on the data."""
        return {
            name: value
            for name, value in self.given.items()
            if name != "shots_from" or isinstance(value, str | os.PathLike)
        }

    def describe(self) -> str:
        description = f", {len(self.shots)}-shot" * bool(self.shots) + ", chat template" * self.chat
        description += ", every assistant turn" * (self.options.turns == "all")
        description += f", {self.options.samples} samples each" * (self.options.samples > 1)
        return f"{self.title} on {len(self.examples):,} example(s) of {self.origin}{description}"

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

    def _missing_group(self, read: Examples) -> dict[str, str]:
        if not (column := self.given.get("group_by")):
            return {}
        names = {str(name) for example in read.items for name in example.row}
        missing = column_key(column) not in map(column_key, names)
        return {"group_by": f"{self.origin}: {unknown('column for group_by', column, names)}"} if missing else {}

    def _selected(self, examples: Iterable[Example]) -> Iterable[Example]:
        return islice(examples, self.options.limit)

    def _prompt_format(self, read: Examples, shots: Examples | None) -> tuple[bool, bool]:
        """Whether the data or the options call for the chat template, and whether that is left to the model.

        Alpaca rows are trained in either format. With a system message or a history they have no raw one.
        """
        alpaca = read.parts["prompt"][:1] == ["instruction"]
        needs_chat = "images" if any(map(has_images, read.items)) else "messages" * self.has_messages
        if needs_chat and self.given.get("chat") is False:
            raise ModelingError(f"chat=False cannot hold: the {needs_chat} of {self.origin} need the chat template.")
        if "system" in self.given and any(example.system_and_turns()[0] for example in read.items):
            self._notes.append(f"system= takes the place of the system messages of {self.origin}.")
        if "chat" in self.given or read.parts["text"]:
            return bool(self.given.get("chat") and not read.parts["text"]), False
        is_open = self.generates or alpaca
        asks_for_chat = self.given.keys() & _SCOPES["chat=True (--chat)"] or (shots and shots.items[0].messages)
        chat = bool(needs_chat or (alpaca and self._chat_columns) or (is_open and asks_for_chat))
        return chat, is_open and not chat

    def _settings(self) -> list[Any]:
        options = self.options
        uses_trl = options.turns == "all" and importlib.util.find_spec("trl") and metadata.version("trl")
        prompt = [self.chat, options.system, self.variables, [shot.content for shot in self.shots]]
        return [type(self).__name__, *prompt, options.turns, uses_trl or None, options.window, options.stride]

    def _check_examples(self) -> None:  # noqa: B027
        """A kind's last look at the examples, before any model is loaded."""

    def _check_options(self) -> None:
        options = self.options
        self._grammar = checked_grammar(self.given)
        if options.turns == "all" and (options.shots or options.shots_from is not None):
            raise ModelingError('turns="all" cannot go with shots, whose answers would be scored too.')
        fields = set(re.findall(r"\{(\w+)}", options.template))
        if "prompt" not in fields or fields - {"prompt", "choices"}:
            raise ModelingError(f"The template {options.template!r} must hold {{prompt}}, and may hold {{choices}}.")

    def _split_off_shots(self, read: Examples, pool: Examples | None) -> tuple[Examples, Iterable[Example]]:
        """The shots, from `pool` or else from the data's start; and the examples that are left to evaluate."""
        count = self.given.get("shots", len(pool.items) if pool else 0)
        if pool and not self.chat and any(shot.messages or shot.images for shot in pool.items):
            raise ModelingError(f"{pool.origin} holds messages or images, which serve as shots only with chat=True.")
        if pool and pool.parts["text"]:
            raise ModelingError(f"{pool.origin} holds plain texts, which cannot serve as shots.")
        source, taken = pool or read, 0 if pool else count
        if count > len(source.items) or taken >= len(read.items):
            raise ModelingError(f"{len(source.items)} example(s) are too few for {count} shots and one to evaluate.")
        if not all(shot.answers for shot in source.items[:count]):
            raise ModelingError(f"Shots need answers, and {source.origin} has none. Take them from another file.")
        return replace(source, items=source.items[:count]), islice(read.items, taken, None)

    def _prepared(self, examples: Iterable[Example], origin: str, has_image_parts: bool) -> Iterable[Example]:
        examples = map(self._templated, examples) if "template" in self.given else examples
        return with_images(examples, origin) if has_image_parts else examples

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
