"""Which choice an answer means, when it may be written as text, letter or index."""

import re
from collections.abc import Callable, Sequence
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


def resolve_answers(questions: Sequence[Question], reading: str | None, notes: list[str]) -> list[int]:
    """A reading that fits every row wins over those that do not. Where two remain and disagree, the user must say."""
    readings = list(READINGS) if reading is None else [reading]
    if reading is None and all(question.answer in question.labels for question in questions):
        readings = ["letter"]
    table = {name: [_read(name, question) for question in questions] for name in readings}
    complete = [name for name in readings if None not in table[name]]
    readings = complete or [name for name in readings if name != "index1" or reading]
    if "index0" in readings and "index1" in readings:
        readings.remove("index1")
        if "text" not in readings:
            notes.append("No answer is 0. They were counted from 0 all the same; if not, pass --answer-as index1.")
    elif readings == ["index1"] and not reading:
        notes.append("The answers were counted from 1, since none is 0 and one equals its number of choices.")

    answers = []
    for row, question in enumerate(questions):
        meant = {name: index for name in readings if (index := table[name][row]) is not None}
        if not meant:
            forms = f"as {reading}" if reading else "by text, letter or index from 0"
            raise ModelingError(
                f"{question.where}: the answer {question.answer!r:.60} names none of the "
                f"{len(question.choices)} choices {forms}."
            )
        if len({question.choices[index] for index in meant.values()}) > 1:
            ways = " or ".join(f"{question.choices[index]!r:.40} (as {name})" for name, index in meant.items())
            raise ModelingError(
                f"{question.where}: the answer {question.answer!r} may mean {ways}. Say which with --answer-as."
            )
        answers.append(next(iter(meant.values())))
    return answers
