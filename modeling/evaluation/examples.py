"""From rows to examples: which column plays which part, and what kind of task that makes."""

import ast
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from modeling.errors import ModelingError, unknown
from modeling.evaluation.answers import Question, resolve_answers
from modeling.evaluation.tables import Row, column_key, make_row, read_rows

Data: TypeAlias = str | os.PathLike[str] | Iterable[Mapping[str, Any] | str]
KINDS = ("perplexity", "choice", "generate")
_COMPLETIONS = ("completion", "response", "output", "continuation")
_ROLES = {
    "text": ("text", "content", "document"),
    "messages": ("messages", "conversation"),
    "prompt": ("prompt", "question", "query", "context", "ctx", "input", "instruction", "problem", "goal", "passage"),
    "choices": ("choices", "options", "endings"),
    "answer": ("answer", "answers", "answerkey", "correctanswer", "correct", "label", "target", "gold", *_COMPLETIONS),
}
_QUOTED = r"'[^']*'" r'|"[^"]*"'
_ONE_CHOICE = re.compile(r"(choice|option|ending|answer|sol)([a-j]|\d\d?)|[a-j]")


@dataclass(frozen=True)
class Example:
    """With neither `prompt` nor `messages`, `answers` holds a text to be scored whole."""

    place: str
    answers: tuple[str, ...]
    """Those that count as right."""
    prompt: str = ""
    messages: tuple[Mapping[str, Any], ...] = ()
    choices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Examples:
    origin: str
    kind: str
    items: list[Example]
    notes: list[str]


def read_examples(
    data: Data,
    kind: str | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    answer_as: str | None = None,
    split: str | None = None,
) -> Examples:
    if kind is not None and kind not in KINDS:
        raise unknown("task", kind, KINDS)
    named, notes = _named_columns(columns or {}), list[str]()
    if isinstance(data, str | os.PathLike):
        known = {key for keys in (*_ROLES.values(), *named.values()) for key in keys}
        origin = os.fspath(data)
        rows = read_rows(
            Path(data).expanduser(), lambda key: key in known or bool(_ONE_CHOICE.fullmatch(key)), split, notes
        )
    elif isinstance(data, Iterable) and not isinstance(data, Mapping | bytes) and split is None:
        origin, rows = "The data", [make_row("The data", f"item {i}", row) for i, row in enumerate(data, 1)]
    else:
        raise ModelingError("The data must be a file, or a list of examples without split=.")
    if not (rows := [row for row in rows if not all(map(_is_empty, row.cells.values()))]):
        raise ModelingError(f"{origin} holds no examples.")

    reader = _Reader(origin, rows, named, kind)
    if answer_as is not None and not reader.roles["choices"]:
        raise ModelingError(f"answer_as applies to multiple choice, but {origin} has no choices.")
    items = [reader.example(row) for row in rows]
    if reader.roles["choices"]:
        right = resolve_answers(reader.questions, answer_as, notes)
        items = [replace(item, answers=(item.choices[index],)) for item, index in zip(items, right, strict=True)]
    return Examples(origin, reader.kind, items, notes)


def _named_columns(columns: Mapping[str, str | Sequence[str]]) -> dict[str, list[str]]:
    for role in columns.keys() - _ROLES.keys():
        raise unknown("part for a column", role, _ROLES)
    return {
        role: [column_key(n) for n in ([names] if isinstance(names, str) else names)] for role, names in columns.items()
    }


def _is_empty(cell: Any) -> bool:
    return cell is None or cell != cell or cell == [] or (isinstance(cell, str) and not cell.strip())


def _structure(cell: Any) -> Any:
    """A list or object that was saved into one cell, by a JSON writer or by pandas."""
    if isinstance(cell, str) and cell.startswith(("[", "{")):
        if re.fullmatch(rf"\[(({_QUOTED})\s+)+({_QUOTED})\]", cell):  # numpy prints no commas
            cell = f"[{', '.join(re.findall(_QUOTED, cell))}]"
        for parse in (json.loads, ast.literal_eval):
            try:
                return parse(cell)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                continue
    return cell


class _Reader:
    def __init__(self, origin: str, rows: list[Row], named: dict[str, list[str]], kind: str | None) -> None:
        self.origin, self.questions = origin, list[Question]()
        present = list(dict.fromkeys(key for row in rows for key in row.cells))
        where, taken = f"{origin}, {rows[0].place}", {key for keys in named.values() for key in keys}
        for key in taken - set(present):
            raise ModelingError(f"{where}: {unknown('column', key, present)}")
        free = [key for key in present if key not in taken]
        self.roles = roles = {role: [key for key in free if key in keys] for role, keys in _ROLES.items()}
        if not roles["choices"] and len(several := [key for key in free if _ONE_CHOICE.fullmatch(key)]) > 1:
            roles["choices"] = sorted(several, key=lambda key: (len(key), key))
        elif len(roles["choices"]) > 1 and "choices" not in named:
            raise ModelingError(f"{where}: the choices may be {' or '.join(roles['choices'])}. Name one with --column.")
        roles |= named
        if not roles["prompt"] and "text" not in named and roles["answer"] and (roles["choices"] or kind == "generate"):
            roles["prompt"] = roles["text"]

        if "text" in named or not (roles["messages"] or (roles["prompt"] and roles["answer"])):
            used, self.kind = ["text"], "perplexity"
        elif roles["messages"] and not (roles["prompt"] and roles["answer"]):
            used, self.kind = ["messages", "answer"], "generate" if roles["answer"] else "perplexity"
        else:
            used = ["prompt", "choices", "answer"]
            self.kind = (
                "choice" if roles["choices"] else "perplexity" if roles["answer"][0] in _COMPLETIONS else "generate"
            )
        if (used == ["text"] and (not roles["text"] or kind not in (None, "perplexity"))) or (
            kind == "choice" != self.kind
        ):
            raise ModelingError(
                f"{where}: the columns {', '.join(present)} make no {kind + ' ' if kind else ''}task. It takes text or "
                "messages; or a question and an answer, with choices for multiple choice. "
                "Name yours with --column, as in --column prompt=NAME."
            )
        self.kind = kind or self.kind
        for role in roles:
            roles[role] = roles[role] if role in used else []
            if role != "choices" and len(roles[role]) > 1 and (role not in named or role not in ("prompt", "text")):
                join = f", or join them with --column {role}={','.join(roles[role])}" * (role in ("prompt", "text"))
                raise ModelingError(
                    f"{where}: the {role} may be {' or '.join(roles[role])}. Name one with --column {role}=NAME{join}."
                )

    def example(self, row: Row) -> Example:
        if self.roles["text"]:
            return Example(row.place, (self._joined(row, "text"),))
        if self.roles["messages"]:
            messages = self._messages(row)
            if self.roles["answer"]:
                return Example(row.place, self._answers(row), messages=messages)
            if len(messages) < 2 or messages[-1]["role"] != "assistant":
                raise self._error(row, "the last message must be the assistant's answer to those before it")
            return Example(row.place, (self._text(row, "answer", messages[-1]["content"]),), messages=messages[:-1])
        example = Example(row.place, self._answers(row), self._joined(row, "prompt"))
        if not self.roles["choices"]:
            return example
        choices, labels = self._choices(row)
        if len(example.answers) > 1:
            raise self._error(row, "multiple choice takes one answer")
        self.questions.append(Question(f"{self.origin}, {row.place}", choices, example.answers[0], labels))
        return replace(example, choices=choices)

    def _error(self, row: Row, problem: str) -> ModelingError:
        return ModelingError(f"{self.origin}, {row.place}: {problem}.")

    def _text(self, row: Row, what: str, cell: Any) -> str:
        if _is_empty(cell):
            raise self._error(row, f"the {what} is missing or empty")
        if not isinstance(cell, str | int | float):
            raise self._error(row, f"the {what} must be text, not {cell!r:.60}")
        if re.search(
            r"[\ud800-\udfff]", text := str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
        ):
            raise self._error(row, f"the {what} holds half of a surrogate pair")
        return text

    def _joined(self, row: Row, role: str) -> str:
        cells = [cell for key in self.roles[role] if not _is_empty(cell := row.cells.get(key))]
        return "\n\n".join(self._text(row, " or ".join(self.roles[role]), cell) for cell in cells or [None])

    def _answers(self, row: Row) -> tuple[str, ...]:
        (key,) = self.roles["answer"]
        cell = _structure(row.cells.get(key)) if key == "answers" else row.cells.get(key)
        cell = cell.get("text") if isinstance(cell, Mapping) and "text" in cell else cell
        return tuple(self._text(row, key, answer) for answer in (cell if isinstance(cell, list) and cell else [cell]))

    def _messages(self, row: Row) -> tuple[Mapping[str, Any], ...]:
        messages = _structure(row.cells.get(self.roles["messages"][0]))
        whole = isinstance(messages, list) and all(
            isinstance(m, Mapping) and {"role", "content"} <= m.keys() for m in messages
        )
        if not whole or not messages:
            raise self._error(row, "messages must be a list of objects with a role and a content")
        return tuple(messages)

    def _choices(self, row: Row) -> tuple[tuple[str, ...], list[str]]:
        keys = self.roles["choices"]
        labels: Iterable[Any] = ()
        cells = [row.cells.get(key) for key in keys]
        while len(keys) > 1 and cells and _is_empty(cells[-1]):
            cells.pop()
        value = _structure(cells[0]) if len(keys) == 1 else cells
        if isinstance(value, list) and value and all(isinstance(c, Mapping) and "text" in c for c in value):
            value = {"text": [c["text"] for c in value], "label": [c["label"] for c in value if "label" in c]}
        if isinstance(value, Mapping):
            labels, value = (value.get("label") or [], value["text"]) if "text" in value else (value, [*value.values()])
        elif isinstance(value, str):
            value = [choice.strip() for choice in value.split("|")]
        if not isinstance(value, list | tuple) or len(value) < 2:
            raise self._error(row, f"the choices must be a list of two or more, or parted by |, not {cells!r:.60}")
        return tuple(self._text(row, f"choice {i}", choice) for i, choice in enumerate(value, 1)), list(
            map(str, labels)
        )
