"""From rows to what a batch job gives the model. No answer is needed, and a row that is wrong spoils no other."""

import json
import re
import string
from collections.abc import Sequence
from typing import Any

from modeling.api.text.chat_template import plain_roles
from modeling.errors import ModelingError, unknown
from modeling.evaluation.data.cells import is_empty
from modeling.evaluation.data.columns import (
    _USUAL_KEYS,
    CHAT_PARTS,
    COMPLETIONS,
    column_key,
    marks_header,
    named_parts,
    unused_columns,
)
from modeling.evaluation.data.conversations import Turns
from modeling.evaluation.data.examples import Example, _Reader
from modeling.evaluation.data.images import has_images, with_pictures
from modeling.evaluation.data.rows import Row
from modeling.options.evaluation import EvaluationOptions

_INPUT_PARTS = ("text", "messages", "prompt", "images", *CHAT_PARTS)
_INPUT_KEYS = {key for part in _INPUT_PARTS for key in _USUAL_KEYS[part]}
_INPUT_KEYS |= {"video", "videos", "audio", "audios", "filename", "filenames"}
_FIELD = re.compile(r"\{(\w[\w -]*)}")
_WITHOUT_ANSWERS = EvaluationOptions(task="generate", scorer=print)
"""With a scorer, the examples' reader asks for no answers."""


class PromptFormat:
    """What the options of `batch` say about the columns."""

    def __init__(self, options: Any) -> None:
        self.options, self.named = options, named_parts(options.columns or {})
        for part in self.named.keys() - {*_INPUT_PARTS, *["answer"] * (options.task == "classify")}:
            raise ModelingError(f"The column named as the {part} would go unused, since the task is to {options.task}.")
        if "text" in self.named:
            self.named["prompt"] = self.named.get("prompt", []) + self.named.pop("text")
        self.fields = list(dict.fromkeys(map(column_key, _FIELD.findall(options.template or ""))))
        if options.template and not self.fields:
            raise ModelingError(
                f"The template {options.template!r:.60} names no column, as {{prompt}} or {{title}} do."
            )
        if self.fields and "prompt" not in self.fields:
            if self.named.keys() & {"prompt", "messages"}:
                raise ModelingError("The template has no {prompt}, so the column named for that would go unused.")
            self.named["prompt"] = self.fields

    def is_column(self, key: str) -> bool:
        return key in self.fields or marks_header(key, self.named)


class PromptReader(_Reader):
    """Reads rows by the layout that `rows` show. Its examples have either a `prompt` or whole `messages`."""

    def __init__(self, origin: str, rows: Sequence[Row], form: PromptFormat) -> None:
        self._format, self._options = form, form.options
        named, task = dict(form.named), form.options.task
        present = list(dict.fromkeys(key for row in rows for key in row.cells))
        names = {column_key(name): str(name) for name in dict.fromkeys(name for row in rows for name in row.written)}
        chosen = {key for keys in named.values() for key in keys}
        for key in sorted({*chosen, *form.fields} - {"prompt"} - set(present)):
            raise ModelingError(f"{origin}: {unknown('column', key, names.values())}")
        answer = named.pop("answer", None) or [key for key in present if key in COMPLETIONS and key not in chosen]
        filled = {key for row in rows for key in _USUAL_KEYS["messages"] if not is_empty(row.cells.get(key))}
        passed_over = {*answer, *(key for key in _USUAL_KEYS["messages"] if "prompt" in named or key not in filled)}
        wanted = _INPUT_KEYS - passed_over | chosen - set(answer)
        usable = [key for key in present if key in wanted]
        found = {part: [key for key in usable if key in _USUAL_KEYS[part]] for part in ("text", "prompt", "messages")}
        if not named.keys() & {"prompt", "messages"}:
            self._check_one_input(origin, list(names.values()), found, task)
        narrowed = [Row(r.place, {k: v for k, v in r.cells.items() if k in wanted}, {}, r.flat, r.folder) for r in rows]
        super().__init__(origin, narrowed, named, _WITHOUT_ANSWERS)
        is_text = not self.parts["messages"] and set(self.parts["prompt"]) <= set(found["text"])
        self.parts["answer"] = answer if task == "classify" and ("answer" in form.named or not is_text) else []
        if len(self.parts["answer"]) > 1:
            raise ModelingError(
                f"{origin}: the answer may be {' or '.join(answer)}. Name one with --column answer=NAME."
            )
        self._other_columns = form.fields
        self._check_form()
        columns = [key for keys in self.parts.values() for key in keys]
        is_simple = len(columns) == 1 and not form.options.template and form.options.system is None
        self._only_column = columns[0] if is_simple else None
        if unused_columns([key for key in present if key not in form.fields], self.parts):
            read = ", ".join(names[key] for key in dict.fromkeys([*columns, *form.fields]) if key in names)
            self.notes["read"] = f"{origin}: the model is given {read}. --column and --template choose other columns."

    def fits(self, row: Row) -> bool:
        """Data may mix conversations and plain prompts."""
        has_prompt = not row.cells.keys().isdisjoint(_USUAL_KEYS["prompt"]) and "messages" not in self._format.named
        return not (self.parts["messages"] and has_prompt and self._cell(row, "messages") is None)

    def example(self, row: Row) -> Example:
        self.check_names(row)
        options, cell = self._options, self._only_column and row.cells.get(self._only_column)
        if self.parts["messages"] and plain_roles(cell):  # The two commonest forms, in a fifth of the time.
            return Example(row.place, (), messages=tuple(cell or ()))
        if self.parts["prompt"] and type(cell) is str and cell[:1].isalnum():
            return Example(row.place, (), cell)
        if self.parts["messages"] and self._cell(row, "messages") is None:
            raise self._error(row, "the messages are missing or empty")
        try:
            example = Example(row.place, (), self._templated(row)) if options.template else self._opening(row)
            example = self._with_chat_columns(row, example)
            reply = self._reply(row)
        except ValueError as error:
            raise self._error(row, str(error)) from error
        if options.chat is False or options.task == "embed":
            if example.messages:
                raise self._error(row, "it holds messages, where plain text is needed")
            return Example(row.place, (), example.prompt + "".join(turn["content"] for turn in reply))
        if not (example.messages or example.preamble or reply or options.system is not None or has_images(example)):
            return Example(row.place, (), example.prompt, variables=example.variables)
        return Example(row.place, (), messages=(*self._conversation(row, example), *reply), variables=example.variables)

    @staticmethod
    def _check_one_input(origin: str, present: Sequence[str], found: dict[str, list[str]], task: str) -> None:
        if not any(found.values()):
            raise ModelingError(
                f"{origin}: none of the columns {', '.join(present)} is a prompt, a text or messages. Name one with "
                "--column prompt=NAME, or put several in a --template."
            )
        if task != "generate" and found["text"] and (others := found["prompt"] + found["messages"]):
            raise ModelingError(
                f"{origin}: the text to {task} may be {' or '.join(found['text'] + others)}. "
                "Name one with --column text=NAME."
            )

    def _check_form(self) -> None:
        options = self._options
        for part in ("messages", "images"):
            if self.parts[part] and (options.chat is False or options.task == "embed"):
                cause = "chat=False" if options.chat is False else "embed"
                raise ModelingError(f"{cause} takes plain text, and {self.origin} holds {part}.")
        if self.parts["messages"] and options.template:
            raise ModelingError(f"The template's {{prompt}} takes text, and {self.origin} holds messages.")
        if options.chat is False or options.task == "embed":
            self.parts |= {part: [] for part in CHAT_PARTS}

    def _conversation(self, row: Row, example: Example) -> Turns:
        turns = example.opening
        if self._options.task == "generate" and turns[-1]["role"] == "assistant":
            self.notes["answers"] = f"{self.origin}: where the last message is the assistant's, it is generated anew."
            if not (turns := turns[:-1]):
                raise self._error(row, "it has no message but the assistant's")
        if (system := self._options.system) is not None:
            turns = ({"role": "system", "content": system}, *turns[turns[0]["role"] == "system" :])
        try:
            return with_pictures(turns, example.images, example.folder) if has_images(example) else turns
        except ModelingError as error:
            raise self._error(row, str(error).removesuffix(".")) from error

    def _reply(self, row: Row) -> Turns:
        """The answer that a classifier is to judge with its prompt."""
        if not self.parts["answer"]:
            return ()
        if turns := self._turns(row, "answer"):
            return turns
        return ({"role": "assistant", "content": self._text(row, "answer", self._cell(row, "answer"))},)

    def _templated(self, row: Row) -> str:
        return _FIELD.sub(lambda match: self._field(row, column_key(match[1])), self._options.template)

    def _field(self, row: Row, key: str) -> str:
        if key == "prompt":
            return self._joined(row, "prompt")
        if key == "choices":
            self.parts["choices"] = [key]
            if len(choices := self._choices(row)[0]) > len(string.ascii_uppercase):
                raise ValueError("there are more choices than letters")
            return "\n".join(map("{}. {}".format, string.ascii_uppercase, choices))
        if isinstance(cell := row.cells.get(key), list | dict):
            return json.dumps(cell, ensure_ascii=False, default=str)
        return cell if isinstance(cell, str) and is_empty(cell) else self._text(row, key, cell)
