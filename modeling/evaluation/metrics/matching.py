"""Whether a generated answer is right."""

import functools
import importlib.util
import re
import threading
import unicodedata
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import regex

from modeling.api.text.reasoning import FORMATS
from modeling.errors import ModelingError

EXTRACT_SECONDS = 1
"""How long `extract` may search one text."""
MATH_EXTRA = 'pip install "radix-modeling[math]"'
_MAX_FORMULA = 1000
"""Characters. Longer formulas are compared as text."""
_CLOSING_CHARACTERS = 80
"""What may follow the number that an output concludes with: the rest of its sentence, and a farewell."""
_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}([,' \u00a0\u2009\u202f])\d{3}(\1\d{3})*(?!\d|,\d)")
_FORMULA = re.compile(r"[\w)] ?[+*/^] ?[\w(]")
_NUMBER = re.compile(r"(?<![\w.])[-\u2212]?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:/\d+)?")
_NUMBER_WITH_UNIT = re.compile(
    rf"(?:[a-zA-Z] ?= ?)?[€£]?((?>{_NUMBER.pattern}))(?!.*(?:hundred|thousand|illion|dozen|\bor\b))"
    r"(?: ?\\?%| ?\^\{?\\circ}?| ?\\(?:text|mathrm)\{[^\d{}]*}| [a-zA-Z]{2}[^\d\\]*)?"
)
_SENTENCE_END = re.compile(r"(?<!\b[A-Z][a-z])\. +(?=[A-Z])")
_LATEX = re.compile(
    r"\\(?:boxed|fbox|[dt]?frac|sqrt|pi|cdot|times|left|text\w*|math\w+|infty|circ|log|ln|sin|cos|tan|begin)(?![a-z])"
    r"|\w\^[{\d]"
)
_BOX = re.compile(r"\\(?:boxed|fbox)(?:\s*\{(?!\s*})| +([^$\s{]+))")
_ANNOUNCED = re.compile(r"^####(?= ?[^#\n]+\Z)|(?i:\banswer is\b:?|\banswer\** ?:)", re.MULTILINE)


def words(text: str) -> list[str]:
    """The words of a text without case and punctuation. Numbers count by their value: 1,000 is 1000.0, 1/2 is 0.5."""
    text = _GROUPED.sub(lambda number: number[0].replace(number[1], ""), text.replace("\u2212", "-"))
    text = re.sub(r"(?<![\w.])\.(?=\d)", "0.", unicodedata.normalize("NFKC", text).casefold().replace("\u2044", "/"))
    ignored = "" if _FORMULA.search(text) else "()*"
    split = re.findall(rf"-?\d+(?:[.,/]\d+)*|(?<![\w-])-(?=\w)|[^\W\d]+|[^\w\s.,;:!?'\"{ignored}-]", text)
    has_value = re.compile(r"-?\d{1,99}(\.\d{1,99}|/[1-9]\d{0,99})", re.ASCII).fullmatch
    return [str(Fraction(word)) if has_value(word) else word for word in split]


def last_box(text: str) -> str | None:
    r"""What the last \boxed{...} that is not empty holds, if its braces close."""
    if not (boxes := list(_BOX.finditer(text))):
        return None
    box, depth = boxes[-1], 1
    if box[1]:
        return box[1].rstrip(".")
    for brace in re.compile(r"\\.|[{}]").finditer(text, box.end()):
        if not (depth := depth + (brace[0] == "{") - (brace[0] == "}")):
            return text[box.end() : brace.start()].strip()
    return None


def marked_answer(text: str, may_go_on: bool = False) -> str | None:
    r"""The final answer of a worked solution: in <answer> tags, in \boxed{}, or after the last #### or "answer is".

    Only with `may_go_on` does an announcement count that further lines follow.
    """
    before, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in before:
        inner = before.rpartition("<answer>")[2].strip()
        return last_box(inner) or inner
    if (boxed := last_box(text)) is not None:
        return boxed
    if announced := list(_ANNOUNCED.finditer(text := text.strip())):
        line, goes_on, _ = text[announced[-1].end() :].lstrip("* \n").partition("\n")
        return None if goes_on and not may_go_on else _bare(line) or None
    return None


def _bare(text: str) -> str:
    return text.rstrip(".* ").strip("$")


def is_worked(text: str) -> bool:
    """Whether a text is longer than an answer alone would be."""
    return "\n" in text.strip() or len(text.split(maxsplit=12)) > 12


def is_latex(text: str) -> bool:
    return _LATEX.search(text) is not None


@functools.cache
def has_math_verify() -> bool:
    return importlib.util.find_spec("math_verify") is not None


def without_reasoning(answer: str) -> str:
    for end in {markers.end for markers in FORMATS.values()}:
        answer = answer.rpartition(end)[2].strip() or answer.strip()
    return answer


def match(answers: Sequence[str], content: str, extract: str | None, is_whole: bool = True) -> dict[str, Any]:
    """The fields of a record that compare an output's `content` with the example's answers, if it has any.

    An output `is_whole` unless a limit, a loop or an error ended it.
    """
    solutions = [without_reasoning(answer) for answer in answers]
    if extract:
        prediction = _extracted(extract, content)
        finals = [_extracted(extract, solution) or solution for solution in solutions]
    else:
        finals = [marked_answer(solution) or solution for solution in solutions]
        prediction = _prediction(content.strip(), finals, finals != solutions, is_whole)
    if not answers:
        return {"prediction": prediction}
    exact, is_math = prediction in finals, any(map(is_latex, (prediction if extract else content, *solutions)))
    # In mathematics, an exclamation mark is no punctuation.
    alike = (final for final in finals if not is_math or final.count("!") == prediction.count("!"))
    loose = exact or any(words(final) == words(prediction) != [] for final in alike)
    if not loose and is_math and has_math_verify():
        loose = any(_same_value(final, prediction) for final in finals)
    return {"answer": " | ".join(finals), "prediction": prediction, "exact": exact, "loose": loose}


def _prediction(content: str, finals: Sequence[str], solutions_are_worked: bool, is_whole: bool) -> str:
    """Where the answers are numbers and a worked output marks none, it counts as the number that it concludes with.

    That is its last, if the output came to an end and says little more. Any long text has some last number.
    """
    if content in finals:
        return content
    marked, are_numbers = marked_answer(content, may_go_on=True), finals and all(map(_NUMBER.fullmatch, finals))
    if marked and marked not in finals and last_box(content) is None and "</answer>" not in content:
        marked = _bare(_SENTENCE_END.split(marked)[0])
    if not are_numbers:
        return marked or content
    if marked:
        number = _NUMBER_WITH_UNIT.fullmatch(re.sub(r"\\[!, ]|\\?\$|\{(?=,})|(?<=\{,)}", "", marked))
        return _grouped_as(number[1], finals) if number else marked
    numbers = list(_NUMBER.finditer(content)) if is_whole and (solutions_are_worked or is_worked(content)) else []
    concludes = numbers and len(content) - numbers[-1].end() <= _CLOSING_CHARACTERS
    return _grouped_as(numbers[-1][0], finals) if concludes else content


def _grouped_as(number: str, finals: Sequence[str]) -> str:
    """A number that was taken out of a text, with commas where the answer has them."""
    return next((final for final in finals if final.replace(",", "") == number.replace(",", "")), number)


def _extracted(pattern: str, text: str) -> str:
    try:
        matches = list(regex.finditer(pattern, text, timeout=EXTRACT_SECONDS))
    except TimeoutError:
        raise ModelingError(
            f"extract={pattern!r:.80} backtracks for over {EXTRACT_SECONDS} s on {text!r:.80}. Avoid nested repeats."
        ) from None
    return (matches[-1][min(matches[-1].re.groups, 1)] or "").strip() if matches else ""


@functools.lru_cache(1 << 14)
def _same_value(answer: str, prediction: str) -> bool:
    from math_verify import parse, verify

    # Its time limits are signals, which only the main thread gets. Elsewhere a tower of powers would never end.
    seconds = 5 if threading.current_thread() is threading.main_thread() else None
    if seconds is None and re.search(r"\^\W*\d+\W*\^|\^\W*\d{5}|\d{4}!", answer + " " + prediction):
        return False

    def parsed(text: str) -> Any:
        text = text[-_MAX_FORMULA:]
        text = re.sub(r"(?<=\d)e([-+]?\d+)\b", r"\\times 10^{\1}", text)
        return parse(text if "$" in text or "\\(" in text else rf"\boxed{{{text}}}", parsing_timeout=seconds)

    return len(answer) <= _MAX_FORMULA and verify(parsed(answer), parsed(prediction), timeout_seconds=seconds)
