"""Examples with the settings that turn them into prompts."""

import functools
import hashlib
import re
import string
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypedDict

from modeling import checks
from modeling.api.text import structured_output
from modeling.api.text.chat_template import take_template_variables
from modeling.api.text.detokenizer import checked_stops
from modeling.api.text.prompts import SURROGATE
from modeling.errors import ModelingError, unknown
from modeling.evaluation.columns import CHAT_PARTS
from modeling.evaluation.conversations import Turns
from modeling.evaluation.example_images import has_images, pictures, with_images
from modeling.evaluation.examples import Example, Examples, read_examples
from modeling.evaluation.metrics import METRICS_OF
from modeling.evaluation.tables import SPLITS, Data, Selection
from modeling.options.sampling import CONSTRAINTS, SamplingParams


class TaskOptions(TypedDict, total=False):
    """None stands for the default. docs/evaluation.md describes them."""

    task: str | None
    columns: Mapping[str, str | Sequence[str]] | None
    answer_as: str | None
    split: str | None
    subset: str | None
    limit: int | None
    shots: int | None
    shots_from: Data | None
    template: str | None
    chat: bool | None
    system: str | None
    turns: str | None
    enable_thinking: bool | None
    chat_template_kwargs: Mapping[str, Any] | None
    max_new_tokens: int | None
    stop: str | Sequence[str] | None
    extract: str | None
    json_schema: Any
    regex: str | None
    choices: Sequence[str] | None
    grammar: str | None
    scorer: Callable[[dict[str, Any], str], float | Mapping[str, float]] | None
    samples: int | None
    pass_at: Sequence[int] | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    window: int | None
    stride: int | None


TURNS = ("last", "all")
_TEXT_OPTIONS = ("task", "answer_as", "split", "subset", "template", "system", "turns", "extract")
_SAMPLING = ("temperature", "top_p", "top_k")
_OF_GENERATION = (*CONSTRAINTS, *_SAMPLING, "seed", "samples", "pass_at", "scorer")
_NOT_IN_RECORDS = ("shots_from", "scorer", "pass_at")
"""The shots count by their content, and the other two are applied to records that exist already."""


def as_continuation(context: str, answer: str) -> str:
    """The answer as it follows its context: after a space, unless either of them brings whitespace."""
    return answer if context[-1:].isspace() or answer[:1].isspace() else f" {answer}"


def replies(example: Example, texts: Sequence[str]) -> Sequence[Turns]:
    """`texts`, which are the example's answer or its choices, as the assistant's messages."""
    return example.replies[: len(texts)] or [({"role": "assistant", "content": text},) for text in texts]


def _system_and_turns(example: Example) -> tuple[Turns, Turns]:
    turns = (*example.preamble, *(example.messages or [{"role": "user", "content": example.prompt}]))
    count = int(turns[0]["role"] == "system")
    return turns[:count], turns[count:]


def _content(example: Example) -> str:
    return ascii(replace(example, place=""))


class Task:
    """Making one reads and checks everything, so that bad data is found before a model is loaded.

    As `one_of_several` tasks with the same options, it leaves out those that do not apply to it, and lists them.
    """

    def __init__(self, data: Data, options: Mapping[str, Any], one_of_several: bool = False) -> None:
        for name in options.keys() - TaskOptions.__annotations__.keys():
            raise unknown("option", name, TaskOptions.__annotations__)
        self.options = given = {name: value for name, value in options.items() if value is not None}
        for name in given.keys() & _TEXT_OPTIONS:
            if not isinstance(given[name], str):
                raise ModelingError(f"{name} must be text, not {given[name]!r:.60}.")
            if SURROGATE.search(given[name]):
                raise ModelingError(f"{name} is not valid Unicode: {given[name]!r:.60}.")
        if given.get("turns", "last") not in TURNS:
            raise unknown("turns", given["turns"], TURNS)
        self.all_turns = given.get("turns") == "all"
        self.variables = take_template_variables(dict(given))
        reading, split = (given.get("columns"), given.get("answer_as")), given.get("split")
        if (has_scorer := "scorer" in given) and not callable(given["scorer"]):
            raise ModelingError(f"scorer must be a function of a row and an output, not {given['scorer']!r:.60}.")
        kind = given.get("task", "generate" if has_scorer and not one_of_several else None)
        read = read_examples(data, kind, *reading, Selection(split, given.get("subset")), self.all_turns, has_scorer)
        self.origin, self.kind, self.notes, examples = read.origin, read.kind, read.notes, read.items
        has_messages = any(example.messages or example.replies for example in examples)
        self.whole_texts = bool(read.parts["text"])
        self.has_images = any(map(has_images, examples))
        self.chat = self._is_chat(read, has_messages or self.has_images) and not self.whole_texts
        self.left_out = self._inapplicable(has_messages)
        """Options, with the reason for each."""
        for name, reason in self.left_out.items():
            if not one_of_several:
                raise ModelingError(reason)
            given.pop(name, None)
        self.variables = take_template_variables(dict(given))
        self.all_turns, self._template = given.get("turns") == "all", given.get("template", "{prompt}")
        self.constraint = {name: given[name] for name in CONSTRAINTS if name in given}
        self.scorer, self.has_answers = given.get("scorer"), all(example.answers for example in examples)
        self._check_options(has_messages)
        self._read_sampling()
        self._grammar = structured_output.checked_grammar(self.constraint)

        count = checks.integer("shots", given.get("shots", 0), least=0)
        pool = examples
        if "shots_from" in given:
            subset = given.get("subset") if isinstance(data, str) and given["shots_from"] == data else None
            selection = Selection(split if split in SPLITS else None, subset, ("train", "dev"))
            others = read_examples(given["shots_from"], self.kind, *reading, selection)
            pool, self.notes = others.items, self.notes + others.notes
            if not self.chat and any(shot.messages or shot.images for shot in pool):
                raise ModelingError(
                    f"{others.origin} holds messages or images, which serve as shots only with chat=True."
                )
            if others.parts["text"]:
                raise ModelingError(f"{others.origin} holds plain texts, which cannot serve as shots.")
            count = given.get("shots", len(pool))
        else:
            examples = examples[count:]
        if count > len(pool) or not examples:
            raise ModelingError(f"{len(pool)} example(s) are too few for {count} shots and something to evaluate.")
        if not all(shot.answers for shot in pool[:count]):
            raise ModelingError(f"Shots need answers, and {self.origin} has none. Take them from another file.")
        limit = checks.integer("limit", given.get("limit", len(examples)), least=1)
        self.shots, self.examples = ([self._filled(e) for e in part] for part in (pool[:count], examples[:limit]))
        shots_origin = others.origin if "shots_from" in given else self.origin
        self.shots, self.examples = with_images(self.shots, shots_origin), with_images(self.examples, self.origin)
        self.has_images = any(map(pictures, (*self.shots, *self.examples)))
        shown = {_content(shot) for shot in self.shots}
        if shown and (leaked := sum(_content(example) in shown for example in self.examples)):
            self.notes.append(f"{leaked} of the examples are also shots, so the model is shown their answers.")

    @property
    def fingerprint(self) -> str:
        """Equal for tasks that give equal records."""
        options = self.options | dict.fromkeys(self.constraint, self._grammar)
        settings = sorted((name, value) for name, value in options.items() if name not in _NOT_IN_RECORDS)
        return hashlib.sha256(ascii((self.kind, self.chat, settings, self.shots, self.examples)).encode()).hexdigest()

    @property
    def metrics(self) -> list[str]:
        """Their names, apart from a scorer's."""
        votes = [*(f"pass@{k}" for k in self.pass_at), "majority"] if self.pass_at else []
        return [*votes, *(METRICS_OF[self.kind] if self.has_answers else ())]

    @functools.cached_property
    def default_stop(self) -> str | None:
        """A chat or a constraint ends by itself. Plain text is cut at the first break that no answer has."""
        answers = [answer.strip() for example in (*self.shots, *self.examples) for answer in example.answers]
        breaks = () if self.chat or self.constraint or not self.has_answers else ("\n", "\n\n")
        return next((stop for stop in breaks if not any(stop in answer for answer in answers)), None)

    def describe(self) -> str:
        kind = {"choice": "multiple choice", "generate": "generated answers"}.get(self.kind, self.kind)
        manner = f", {len(self.shots)}-shot" * bool(self.shots) + ", chat template" * self.chat
        manner += ", every assistant turn" * self.all_turns
        manner += f", {self.samples} samples each" * (self.samples > 1)
        return f"{kind} on {len(self.examples):,} example(s) of {self.origin}{manner}"

    def context(self, example: Example) -> str:
        """The plain text before the example's answer. Every example has the same shots, so they are computed once."""
        return "\n\n".join([*(s.prompt + as_continuation(s.prompt, s.answers[0]) for s in self.shots), example.prompt])

    def messages(self, example: Example) -> Turns:
        """The conversation before the example's answer: one system message, the shots, and the example's own turns."""
        system, own = _system_and_turns(example)
        shots = [(*_system_and_turns(shot)[1], *replies(shot, shot.answers[:1])[0]) for shot in self.shots]
        if "system" in self.options:
            system = ({"role": "system", "content": self.options["system"]},)
        return (*system, *(message for shot in shots for message in shot), *own)

    def _is_chat(self, read: Examples, has_messages: bool) -> bool:
        """Alpaca rows with a system message or a history have no plain form, so they count as conversations."""
        columns = [key for part in CHAT_PARTS for key in read.parts[part]]
        alpaca = read.parts["prompt"][:1] == ["instruction"]
        chat = checks.flag("chat", self.options.get("chat", has_messages or (alpaca and bool(columns))))
        if not chat and columns:
            self.notes.append(f"{self.origin}: only with chat=True (--chat) are these used: {', '.join(columns)}.")
        elif not chat and alpaca and "chat" not in self.options:
            self.notes.append(f"{self.origin} is read as plain text. If it was trained as chat, pass --chat.")
        if "system" in self.options and any(_system_and_turns(example)[0] for example in read.items):
            self.notes.append(f"system= takes the place of the system messages of {self.origin}.")
        return chat

    def _filled(self, example: Example) -> Example:
        """With the template applied. If it lists the choices, their letters are what is scored."""
        if len(example.choices) > len(string.ascii_uppercase) and "{choices}" in self._template:
            raise ModelingError(f"{self.origin}, {example.place}: there are more choices than letters.")
        letters = tuple(string.ascii_uppercase[: len(example.choices)])
        listed = "\n".join(f"{letter}. {choice}" for letter, choice in zip(letters, example.choices, strict=False))
        fields = {"{prompt}": example.prompt, "{choices}": listed}
        example = replace(example, prompt=re.sub(r"\{prompt}|\{choices}", lambda m: fields[m[0]], self._template))
        if "{choices}" not in self._template:
            return example
        if not letters or example.replies or self.kind == "preference":
            raise ModelingError(f"The template lists {{choices}}, but {self.origin} has none.")
        return replace(example, choices=letters, answers=(letters[example.choices.index(example.answers[0])],))

    def _read_sampling(self) -> None:
        given = self.options
        self.samples = checks.integer("samples", given.get("samples", 1), least=1)
        self.seed = checks.integer("seed", given.get("seed", 0))
        self.sampling = {"temperature": float("samples" in given)} | {n: given[n] for n in _SAMPLING if n in given}
        if not SamplingParams(**self.sampling).temperature:
            for name in given.keys() & {"top_p", "top_k", "seed", *["samples"] * (self.samples > 1)}:
                raise ModelingError(f"{name} applies only to sampling. Give a temperature above 0.")
        sizes = given.get("pass_at", [])
        if not isinstance(sizes, list | tuple) or (sizes and "samples" not in given):
            raise ModelingError("pass_at must be a list of numbers, and needs samples= (--samples).")
        if any(checks.integer("pass_at", k, least=1) > self.samples for k in sizes):
            raise ModelingError(f"pass@{max(sizes)} cannot be estimated from {self.samples} samples.")
        self.pass_at = sorted({1, *map(int, sizes), self.samples}) if "samples" in given else []

    def _inapplicable(self, has_messages: bool) -> dict[str, str]:
        given, found = self.options, {}
        for names, apply, what in (
            (("shots", "shots_from", "chat"), not self.whole_texts, "examples with a prompt"),
            (("template",), not self.whole_texts and not has_messages, "examples with a prompt column"),
            (("system", "enable_thinking", "chat_template_kwargs"), self.chat, "chat=True (--chat)"),
            (("window", "stride"), self.whole_texts, "the perplexity of whole texts"),
            (("max_new_tokens", "stop", "extract", *_OF_GENERATION), self.kind == "generate", "generated answers"),
        ):
            for name in () if apply else names:
                if given.get(name) or name in self.variables or (name in given and name in _OF_GENERATION):
                    found[name] = f"{name} applies only to {what}, and {self.origin} is read as a {self.kind} task."
        if self.all_turns and not (self.chat and self.kind == "perplexity"):
            found["turns"] = f'turns="all" applies only to the perplexity of conversations, unlike {self.origin}.'
        return found

    def _check_options(self, has_messages: bool) -> None:
        given = self.options
        if self.has_images and given.get("chat") is False:
            raise ModelingError(f"chat=False cannot hold: the images of {self.origin} need the chat template.")
        if has_messages and given.get("chat") is False:
            raise ModelingError(f"chat=False cannot hold: the messages of {self.origin} need the chat template.")
        if given.get("extract") == "":
            raise ModelingError("extract must not be empty.")
        if self.all_turns and (given.get("shots") or "shots_from" in given):
            raise ModelingError('turns="all" cannot go with shots, whose answers would be scored too.')
        checked_stops("stop", given.get("stop", []))
        for name in given.keys() & {"window", "stride", "max_new_tokens"}:
            checks.integer(name, given[name], least=1)
        fields = set(re.findall(r"\{(\w+)}", self._template))
        if "prompt" not in fields or fields - {"prompt", "choices"}:
            raise ModelingError(f"The template {self._template!r} must hold {{prompt}}, and may hold {{choices}}.")
        try:
            re.compile(given.get("extract", ""))
        except (re.error, OverflowError) as error:
            raise ModelingError(f"extract is not a regular expression: {error}.") from error
