"""From rows to examples."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

from modeling.api.text.prompts import SURROGATE
from modeling.api.text.tool_calls import ToolCall, as_tool_call
from modeling.errors import ModelingError
from modeling.evaluation.data.answers import Question, choose_readings, right_choice
from modeling.evaluation.data.cells import (
    holds_images,
    holds_other_media,
    is_empty,
    listed,
    lists_texts,
    names_image_file,
    parse_cell,
)
from modeling.evaluation.data.columns import (
    ALPACA,
    CHAT_PARTS,
    COMPLETIONS,
    Parts,
    assign_parts,
    column_key,
    marks_header,
    named_parts,
    unused_columns,
)
from modeling.evaluation.data.conversations import (
    Turns,
    are_turns,
    as_text,
    read_history,
    read_turns,
    read_variables,
    shown,
)
from modeling.evaluation.data.hf_datasets import Selection
from modeling.evaluation.data.rows import Data, Row, read_rows
from modeling.evaluation.spool import spooled

_MESSAGES = re.compile(r"""\[\s*\{\s*['"](role|content|from)['"]\s*:""")
_VERDICTS = {"true": True, "false": False, "1": True, "0": False}


@dataclass(frozen=True)
class Example:
    """In a perplexity task with neither `prompt` nor `messages`, `answers` holds a text to be scored whole."""

    place: str
    answers: tuple[str, ...]
    """Every answer that counts as right."""
    prompt: str = ""
    messages: Turns = ()
    choices: tuple[str, ...] = ()
    """For a preference pair, the chosen and the rejected text."""
    replies: tuple[Turns, ...] = ()
    """The answer, or each of `choices`, as messages, where the data has them in that form."""
    preamble: Turns = ()
    """The system message and earlier rounds that the data keeps in columns of their own."""
    variables: Mapping[str, Any] = field(default_factory=dict)
    """The variables of the chat template."""
    row: Mapping[str, Any] = field(default_factory=dict, repr=False, compare=False)
    """The row as the data has it, for a scorer."""
    images: tuple[Any, ...] | None = field(default=None, repr=False, compare=False)
    """The cells of its image columns, if the data has any. A `Task` brings them into `messages`."""
    folder: Path = field(default=Path(), repr=False, compare=False)
    labels: Sequence[str] = field(default=(), repr=False, compare=False)
    """The data's names for the choices, if it has any."""
    turn: int = field(default=0, repr=False, compare=False)
    """Which of the assistant's turns it is, from 1, where each is an example."""

    @property
    def content(self) -> str:
        """All that decides the example's result, whatever its place in the data."""
        return ascii(
            (self.answers, self.prompt, self.messages, self.choices, self.replies, self.preamble, self.variables)
        )

    @property
    def opening(self) -> Turns:
        """The messages before the answer."""
        return (*self.preamble, *(self.messages or [{"role": "user", "content": self.prompt}]))

    @property
    def all_messages(self) -> Turns:
        return sum(self.replies, (*self.preamble, *self.messages))

    @property
    def shown_prompt(self) -> str:
        return self.prompt or "\n".join(f"{m['role']}: {as_text(m.get('content')) or ''}" for m in self.messages)

    @property
    def tool_calls(self) -> list[ToolCall]:
        """The calls that the answer begins with."""
        return _tool_calls(self.replies[0][0]) if self.replies else []

    def each_turn(self) -> Iterator["Example"]:
        """An example for each turn of the assistant, after the data's own earlier messages."""
        messages = (*self.opening, *self.as_replies(self.answers[:1])[0]) if self.answers else self.opening
        ends = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
        turns = [
            replace(self, answers=(_answer_in(messages[end : end + 1]),), replies=(messages[end : end + 1],))
            for end in ends
        ]
        if not self.replies:  # The last answer is a cell, which may list several, or there is none.
            ends[-1 if self.answers else len(ends) :] = [len(self.opening)]
            turns[len(ends) - 1 :] = [self]
        for number, (end, example) in enumerate(zip(ends, turns, strict=True), 1):
            place = f"{self.place}, turn {number}"
            yield replace(example, place=place, turn=number, prompt="", preamble=(), messages=messages[:end])

    def system_and_turns(self) -> tuple[Turns, Turns]:
        count = int((turns := self.opening)[0]["role"] == "system")
        return turns[:count], turns[count:]

    def as_replies(self, texts: Sequence[str]) -> Sequence[Turns]:
        """`texts`, which are the example's answer or its choices, as the assistant's messages."""
        return self.replies[: len(texts)] or [({"role": "assistant", "content": text},) for text in texts]


def _tool_calls(message: Mapping[str, Any]) -> list[ToolCall]:
    """Raises a ValueError for a malformed call."""
    return [as_tool_call(call) for call in listed(message.get("tool_calls") or [])]


def _answer_in(reply: Turns) -> Any:
    """What an output is compared with: the calls that a reply begins with, or else its last text."""
    return shown(reply[:1]) if reply[0].get("tool_calls") else as_text(reply[-1].get("content"))


@dataclass(frozen=True)
class Examples:
    origin: str
    kind: str
    items: Sequence[Example]
    notes: list[str]
    parts: Parts
    """The columns that were read. Those for chat alone are listed only if they hold something."""


def read_examples(data: Data, options: Any, selection: Selection) -> Examples:
    """The first `selection.rows` examples, or all. `options` are `EvaluationOptions`."""
    named, notes = named_parts(options.columns or {}), list[str]()
    origin, stream = read_rows(data, lambda key: marks_header(key, named), selection, notes)
    with closing(stream):
        unread = (row for row in stream if _holds_something(row))
        if not (rows := spooled(islice(unread, selection.rows))):
            raise ModelingError(f"{origin} holds no examples.")
        reader = _Reader(origin, rows, named, options)
        if reader.parts["desirable"] and len(rows) == selection.rows:
            rows = spooled(_until_enough(chain(rows, unread), reader, len(rows)))
            reader = _Reader(origin, rows, named, options)
        items = spooled(reader.example(row) for row in rows if reader.is_desirable(row))
        if len(items) < len(rows):
            left_out = (
                f"{len(rows) - len(items)} of {len(rows)} rows are undesirable by their {reader.parts['desirable'][0]}"
            )
            if not items:
                raise ModelingError(f"{origin}: {left_out}, so nothing is left to evaluate.")
            reader.notes["undesirable"] = f"{origin}: {left_out}, and were left out."
        if reader.parts["choices"]:
            questions, further = map(reader.question, items), reader.further_questions(unread)
            readings = [options.answer_as] if options.answer_as else choose_readings(questions, further, notes)
            items = spooled(replace(item, answers=(right_choice(reader.question(item), readings),)) for item in items)
    return Examples(origin, reader.kind, items, notes + list(reader.notes.values()), reader.parts)


def _holds_something(row: Row) -> bool:
    if row.error:
        raise row.error
    return not all(map(is_empty, row.cells.values()))


def _until_enough(rows: Iterator[Row], reader: "_Reader", count: int) -> Iterator[Row]:
    while count and (row := next(rows, None)):
        count -= reader.is_desirable(row)
        yield row


def _find_parts(origin: str, rows: Sequence[Row], named: Parts, options: Any) -> tuple[Parts, str, list[str]]:
    """The columns that are read, the kind of task, and the columns that hold something and go unused."""
    holds_something: dict[str, bool] = {}
    for row in rows:
        for key, cell in row.cells.items():
            holds_something[key] = holds_something.get(key) or not is_empty(cell)
    filled = [key for key, holds in holds_something.items() if holds]
    if not named.keys() & {"desirable", "answer"} and "label" in filled and _label_is_a_verdict(rows):
        named = named | {"desirable": ["label"]}
    where = f"{origin}, {rows[0].place}"
    parts, kind = assign_parts(list(holds_something), named, options.task, where, _needs_no_answers(options))
    parts |= {part: [] for part in CHAT_PARTS if not set(parts[part]) & set(filled)}
    alpaca = parts["prompt"][:1] == ALPACA[:1]
    for part in () if parts["messages"] else set(CHAT_PARTS) - set(named):  # A history may be a patient's.
        cells = (cell for key in parts[part] for row in rows if not is_empty(cell := row.cells.get(key)))
        meant = (_holds_chat_data(part, cell) or (alpaca and isinstance(cell, list)) for cell in cells)
        parts[part] = parts[part] if any(meant) else []
    parts["images"] = _image_columns(origin, rows, filled, parts, "images" in named)
    if options.answer_as is not None and not parts["choices"]:
        raise ModelingError(f"answer_as applies to multiple choice, but {origin} has no choices.")
    grouped = [column_key(options.group_by)] if options.group_by else []
    return parts, kind, unused_columns(filled, parts | {"group": grouped})


def _needs_no_answers(options: Any) -> bool:
    return options.scorer is not None or options.judge is not None


def _images(row: Row, keys: Sequence[str]) -> tuple[Any, ...] | None:
    cells = (parse_cell(cell) if row.flat else cell for key in keys if not is_empty(cell := row.cells.get(key)))
    return tuple(image for cell in cells for image in listed(cell)) if keys else None


def _image_columns(origin: str, rows: Sequence[Row], filled: Sequence[str], parts: Parts, named: bool) -> list[str]:
    """The columns that hold images. Video and audio are refused."""
    used = {key for keys in parts.values() for key in keys}
    for key in {"video", "videos", "audio", "audios"} & set(filled) - used:
        for row in rows:
            if holds_other_media(_images(row, [key])):
                kind = key.removesuffix("s")
                raise ModelingError(
                    f"{origin}, {row.place}: it holds {kind}, but only text and images are implemented."
                )
    keys = [k for k in parts["images"] if named or any(holds_images(_images(row, [k]), row.folder) for row in rows)]
    if keys and parts["text"]:
        raise ModelingError(f"{origin}: {keys[0]} holds images, which need messages or a prompt and an answer.")
    if len(keys) > 1 and not named:
        raise ModelingError(f"{origin}: the images may be {' or '.join(keys)}. Name one with --column images=NAME.")
    if keys or parts["text"]:
        return keys
    # The metadata of an ImageFolder. Elsewhere, such a column may only say where a text came from.
    unused = (key for key in ("filename", "filenames") if key in filled and key not in used)
    return [key for key in unused if any(names_image_file(_images(row, [key]), row.folder) for row in rows)]


def _label_is_a_verdict(rows: Sequence[Row]) -> bool:
    """TRL's unpaired preferences: `label` says whether an answer that the row holds already is a good one."""
    cells = rows[0].cells
    messages = parse_cell(cells.get("messages") or cells.get("conversations"))
    last = messages[-1] if isinstance(messages, list) and are_turns(messages) else {}
    labels = {str(row.cells.get("label")).lower() for row in rows}
    if (last.get("role") or last.get("from")) in ("assistant", "gpt"):
        return bool(labels & {"true", "false"}) or labels <= _VERDICTS.keys()
    return bool(cells.keys() & COMPLETIONS and labels & {"true", "false"})


def _holds_chat_data(part: str, cell: Any) -> bool:
    try:
        if part == "history":
            read_history(parse_cell(cell))
        elif part == "tools":
            read_variables(parse_cell(cell), None, False)
        elif part != "system":
            read_variables(None, parse_cell(cell), False)
    except ValueError:
        return False
    return True


class _Reader:
    """Makes examples of rows, by the layout that `rows` show. With a scorer or a judge, examples need no answers."""

    def __init__(self, origin: str, rows: Sequence[Row], named: Parts, options: Any) -> None:
        self.origin = origin
        self.parts, self.kind, unused = _find_parts(origin, rows, named, options)
        self.notes: dict[str, str] = {}
        self._generates = self.kind == "generate"
        self._needs_no_answers = self._generates and _needs_no_answers(options)
        self._other_columns = [column_key(options.group_by)] if options.group_by else []
        self._all_turns = options.turns == "all"
        self._joint = "\n" if self.parts["prompt"] == ALPACA and "prompt" not in named else "\n\n"
        """What stands between the columns of one prompt."""
        if unused and not (self._generates and options.scorer):
            names = ", ".join(unused)
            self.notes["unused"] = f"{origin}: these columns are not used: {names}. --column gives one a part."

    def is_desirable(self, row: Row) -> bool:
        verdict = _VERDICTS.get(str(cell := self._cell(row, "desirable")).lower())
        if self.parts["desirable"] and verdict is None:
            raise self._error(row, f"{self.parts['desirable'][0]} must be true or false, not {cell!r:.60}")
        return verdict is not False

    def question(self, example: Example) -> Question:
        return Question(f"{self.origin}, {example.place}", example.choices, example.answers[0], example.labels)

    def further_questions(self, rows: Iterable[Row]) -> Iterator[Question]:
        """The questions of rows that will not be used, up to the first that cannot be read."""
        with suppress(ModelingError):
            yield from (self.question(self.example(row)) for row in rows)

    def check_names(self, row: Row) -> None:
        if clash := row.clash(chain(self._other_columns, *self.parts.values())):
            raise self._error(row, clash)

    def example(self, row: Row) -> Example:
        self.check_names(row)
        if self.parts["text"]:
            return Example(row.place, (self._joined(row, "text"),), row=row.written)
        try:
            example = self._pair(row) if self.parts["chosen"] else self._answered(row)
            return self._with_chat_columns(row, example)
        except ValueError as error:
            raise self._error(row, str(error)) from error

    def _cell(self, row: Row, part: str) -> Any:
        cell = row.cells.get(self.parts[part][0]) if self.parts[part] else None
        return None if is_empty(cell) else cell

    def _turns(self, row: Row, part: str) -> Turns:
        """The messages in a cell that may also hold text."""
        cell = self._cell(row, part)
        if row.flat and not are_turns(parsed := parse_cell(cell)) and _MESSAGES.match(str(cell)):
            raise ValueError(f"the {part} looks like messages, but cannot be read. Save the data as JSON Lines")
        return read_turns(cell) if are_turns(cell := parsed if row.flat else cell) else ()

    def _opening(self, row: Row) -> Example:
        """All that comes before the answer."""
        if self.parts["messages"]:
            return Example(row.place, (), messages=read_turns(parse_cell(self._cell(row, "messages"))))
        if len(self.parts["prompt"]) == 1 and (messages := self._turns(row, "prompt")):
            return Example(row.place, (), messages=messages)
        return Example(row.place, (), self._joined(row, "prompt") if self.parts["prompt"] else "")

    def _answered(self, row: Row) -> Example:
        example = self._opening(row)
        if not self.parts["answer"]:
            messages = example.messages
            if self._needs_no_answers and not (messages and messages[-1]["role"] == "assistant"):
                return example
            last = max((i for i, message in enumerate(messages) if message["role"] == "assistant"), default=0)
            if not last or (last < len(messages) - 1 and not self._all_turns):
                raise ValueError("the last message must be the assistant's answer to those before it")
            return self._replying(row, replace(example, messages=messages[:last]), messages[last:])
        if reply := self._turns(row, "answer"):
            return self._replying(row, example, reply)
        example = replace(example, answers=self._answers(row))
        if not self.parts["choices"]:
            return example
        choices, labels = self._choices(row)
        if len(example.answers) > 1:
            raise ValueError("multiple choice takes one answer")
        return replace(example, choices=choices, labels=labels)

    def _replying(self, row: Row, example: Example, reply: Turns) -> Example:
        if self.parts["choices"]:
            raise ValueError("the answer to a multiple choice must name a choice, not be a message")
        for message in (*example.messages, *reply) if self._generates else ():
            _tool_calls(message)
        answer = _answer_in(reply) if self._generates else shown(reply)
        return replace(example, answers=(self._text(row, "answer", answer),), replies=(reply,))

    def _pair(self, row: Row) -> Example:
        """The prompt may be a column of its own, the start that chosen and rejected share, or both."""
        example, sides = self._opening(row), ("chosen", "rejected")
        chosen, rejected = (self._turns(row, side) for side in sides)
        if bool(chosen) != bool(rejected):
            raise ValueError("chosen and rejected must both be text, or both be messages")
        if not chosen:
            texts = [self._text(row, side, self._cell(row, side)) for side in sides]
            if not example.prompt and not example.messages:
                shared = os.path.commonprefix(texts)  # noqa: RUF071
                example = replace(example, prompt=shared[: min(map(len, texts)) - 1].removesuffix(" "))
                texts = [text[len(example.prompt) :] for text in texts]
                if not example.prompt:
                    note = "chosen and rejected share no start, and have no prompt. If there is one, name its column."
                    self.notes.setdefault("prompt", f"{self.origin}, {row.place}: {note}")
            return replace(example, answers=(texts[0],), choices=tuple(texts))
        if chosen[0]["role"] != "assistant" or not (example.prompt or example.messages):
            count = min(len(chosen), len(rejected)) - 1
            count = next((i for i in range(count) if chosen[i] != rejected[i]), count)
            if not count:
                raise ValueError("chosen and rejected share no first message that could be their prompt")
            # A prompt of its own may start earlier than what the two repeat of it, as with a system message.
            earlier = example.messages[:-count] if example.messages[-count:] == chosen[:count] else ()
            example = replace(example, prompt="", messages=(*earlier, *chosen[:count]))
            chosen, rejected = chosen[count:], rejected[count:]
        choices = (self._text(row, "chosen", shown(chosen)), shown(rejected))
        return replace(example, answers=choices[:1], choices=choices, replies=(chosen, rejected))

    def _with_chat_columns(self, row: Row, example: Example) -> Example:
        system, history, tools, template_kwargs = (self._cell(row, part) for part in CHAT_PARTS)
        preamble = read_history(earlier) if (earlier := parse_cell(history)) else ()
        if system is not None and not any(message["role"] == "system" for message in example.messages[:1]):
            preamble = ({"role": "system", "content": self._text(row, "system message", system)}, *preamble)
        sharegpt = self.parts["messages"] == ["conversations"] or self.parts["prompt"][:1] == ALPACA[:1]
        variables = read_variables(parse_cell(tools), parse_cell(template_kwargs), sharegpt)
        of_row: dict[str, Any] = {
            "row": row.written,
            "images": _images(row, self.parts["images"]),
            "folder": row.folder,
        }
        return replace(example, preamble=preamble, variables=variables, **of_row)

    def _error(self, row: Row, problem: str) -> ModelingError:
        return ModelingError(f"{self.origin}, {row.place}: {problem}.")

    def _text(self, row: Row, what: str, cell: Any) -> str:
        if is_empty(cell):
            raise self._error(row, f"the {what} is missing or empty")
        if not isinstance(cell, str | int | float):
            raise self._error(row, f"the {what} must be text, not {cell!r:.60}")
        text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
        if SURROGATE.search(text):
            raise self._error(row, f"the {what} holds half of a surrogate pair")
        return text

    def _joined(self, row: Row, part: str) -> str:
        cells = [cell for key in self.parts[part] if not is_empty(cell := row.cells.get(key))]
        return self._joint.join(self._text(row, " or ".join(self.parts[part]), cell) for cell in cells or [None])

    def _answers(self, row: Row) -> tuple[str, ...]:
        (key,) = self.parts["answer"]
        cell = row.cells.get(key)
        if key == "answers":
            cell = parse_cell(cell)
        elif self._generates and isinstance(cell, str) and lists_texts(parsed := parse_cell(cell, "[{(")):
            reading = "a list of right answers" if row.flat else "one answer, brackets and all"
            other = "text" if row.flat else "a list"
            self.notes.setdefault(
                "list",
                f"{self.origin}, {row.place}: the {key} {cell!r:.60} was read as {reading}, as were others like it. "
                f"If that is wrong, give it as {other} in JSON.",
            )
            cell = parsed if row.flat else cell
        cell = cell.get("text") if isinstance(cell, Mapping) and "text" in cell else cell
        if not (self._generates or self.parts["choices"]) and isinstance(cell, list) and len(cell) > 1:
            self.notes.setdefault("first", f"{self.origin}, {row.place}: of several in {key}, the first is scored.")
        return tuple(self._text(row, key, answer) for answer in (cell if isinstance(cell, list) and cell else [cell]))

    def _choices(self, row: Row) -> tuple[tuple[str, ...], list[str]]:
        keys = self.parts["choices"]
        labels: Iterable[Any] = ()
        cells = [row.cells.get(key) for key in keys]
        while len(keys) > 1 and cells and is_empty(cells[-1]):
            cells.pop()
        value = parse_cell(cells[0]) if len(keys) == 1 else cells
        if isinstance(value, list) and value and all(isinstance(c, Mapping) and "text" in c for c in value):
            value = {"text": [c["text"] for c in value], "label": [c["label"] for c in value if "label" in c]}
        if isinstance(value, Mapping):
            labels, value = (value.get("label") or [], value["text"]) if "text" in value else (value, [*value.values()])
        elif isinstance(value, str):
            value = [choice.strip() for choice in value.split("|")]
        if not isinstance(value, list | tuple) or len(value) < 2:
            raise self._error(row, f"the choices must be a list of two or more, or parted by |, not {cells!r:.60}")
        choices = tuple(self._text(row, f"choice {i}", choice) for i, choice in enumerate(value, 1))
        return choices, list(map(str, labels))
