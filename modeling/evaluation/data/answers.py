"""Which choice an answer means, when it may be written as text, letter or index."""

import re
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

from modeling.errors import ModelingError


class Question(NamedTuple):
    where: str
    choices: Sequence[str]
    answer: str
    labels: Sequence[str] = ()
    """The file's own names for the choices, if it has any."""


def _by_text(question: Question) -> int | None:
    for fold in (str.strip, lambda text: text.strip().casefold()):
        if matches := [i for i, choice in enumerate(question.choices) if fold(choice) == fold(question.answer)]:
            return matches[0]
    return None


def _by_letter(question: Question) -> int | None:
    if question.answer in question.labels:
        return question.labels.index(question.answer)
    match = re.fullmatch(r"\(?([a-z])[.)]?", question.answer.strip().lower())
    return ord(match[1]) - ord("a") if match else None


def _by_number(first: int) -> Callable[[Question], int | None]:
    def read(question: Question) -> int | None:
        match = re.fullmatch(r"(\d{1,9})([.,]0+)?", question.answer.strip())
        return int(match[1]) - first if match else None

    return read


READINGS = {"text": _by_text, "letter": _by_letter, "index0": _by_number(0), "index1": _by_number(1)}


def _read(reading: str, question: Question) -> int | None:
    index = READINGS[reading](question)
    return index if index is not None and 0 <= index < len(question.choices) else None


def choose_readings(questions: Iterable[Question], further: Iterable[Question], notes: list[str]) -> list[str]:
    """The readings that apply. One that fits every question wins over those that do not.

    The `further` questions of the data, past a limit, are read only while readings that disagree remain.
    """
    complete, agreeing, all_labelled = list(READINGS), set(combinations(READINGS, 2)), True
    for question in questions:
        indices = {name: index for name in complete if (index := _read(name, question)) is not None}
        chosen = {name: question.choices[index] for name, index in indices.items()}
        complete, agreeing = list(chosen), {(a, b) for a, b in agreeing if chosen.get(a) == chosen.get(b)}
        all_labelled &= question.answer in question.labels
    if all_labelled:
        return ["letter"]
    remaining = iter(further)
    while not set(combinations(complete, 2)) <= agreeing and (later := next(remaining, None)):
        complete = [name for name in complete if _read(name, later) is not None] or complete
    readings = complete or [name for name in READINGS if name != "index1"]
    if "index0" in readings and "index1" in readings:
        readings.remove("index1")
        if "text" not in readings:
            notes.append("No answer is 0. They were counted from 0 all the same; if not, pass --answer-as index1.")
    elif readings == ["index1"]:
        notes.append("The answers were counted from 1, since none is 0 and one equals its number of choices.")
    return readings


def right_choice(question: Question, readings: Sequence[str]) -> str:
    """Where two readings disagree, the user must say which holds."""
    meant = {name: question.choices[index] for name in readings if (index := _read(name, question)) is not None}
    if not meant:
        forms = f"as {readings[0]}" if len(readings) == 1 else "by text, letter or index from 0"
        raise ModelingError(
            f"{question.where}: the answer {question.answer!r:.60} names none of the "
            f"{len(question.choices)} choices {forms}."
        )
    if len(set(meant.values())) > 1:
        ways = " or ".join(f"{choice!r:.40} (as {name})" for name, choice in meant.items())
        raise ModelingError(
            f"{question.where}: the answer {question.answer!r} may mean {ways}. Say which with --answer-as."
        )
    return next(iter(meant.values()))
