"""Whether a generated answer is right, and whether a low score says anything about the model."""

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from modeling.evaluation.metrics.metric import Record, samples_of

_GROUPED = re.compile(r"(?<![\d.,])[1-9]\d{0,2}([,' \u00a0\u2009\u202f])\d{3}(\1\d{3})*(?!\d|,\d)")
_FORMULA = re.compile(r"[\w)] ?[+*/^] ?[\w(]")
_WORKED = {"####": r"####\s*(.+)", "\\boxed{": r"\\boxed\{(.+)\}", "<answer>": "<answer>(.*?)</answer>"}


def _words(text: str) -> list[str]:
    """The words of a text without case and punctuation. Numbers count by their value: 1,000 is 1000.0."""
    text = _GROUPED.sub(lambda number: number[0].replace(number[1], ""), text.replace("\u2212", "-"))
    text = re.sub(r"(?<![\w.])\.(?=\d)", "0.", unicodedata.normalize("NFKC", text).casefold())
    ignored = "" if _FORMULA.search(text) else "()*"
    words = re.findall(rf"-?\d+(?:[.,/]\d+)*|(?<![\w-])-(?=\w)|[^\W\d]+|[^\w\s.,;:!?'\"{ignored}-]", text)
    return [word.rstrip("0").rstrip(".") if re.fullmatch(r"-?\d+\.\d+", word) else word for word in words]


def _extract(pattern: str | None, text: str) -> str:
    if pattern is None:
        return text.strip()
    matches = list(re.finditer(pattern, text))
    return (matches[-1][min(matches[-1].re.groups, 1)] or "").strip() if matches else ""


def match(answers: Sequence[str], content: str, extract: str | None, reasoning_end: str) -> dict[str, Any]:
    """The fields of a record that compare `content` with the example's answers, which lose their reasoning too."""
    answers = [answer.rpartition(reasoning_end)[2].strip() or answer.strip() for answer in answers]
    prediction, answers = _extract(extract, content), [_extract(extract, answer) or answer for answer in answers]
    if not answers:
        return {"prediction": prediction}
    return {
        "answer": " | ".join(answers),
        "prediction": prediction,
        "exact": prediction in answers,
        "loose": prediction in answers or any(_words(a) == _words(prediction) != [] for a in answers),
    }


def _holds_the_answer(record: Record) -> bool:
    said, answers = " ".join(_words(record["prediction"])), map(_words, record["answer"].split(" | "))
    return any(words and f" {' '.join(words)} " in f" {said} " for words in answers)


def doubts(records: Sequence[Record], options: Any, chat: bool) -> list[str]:
    """Notes on wrong answers that the settings, rather than the model, may be to blame for."""
    records = [sample for record in records for sample in samples_of(record)]
    wrong, limit = [r for r in records if not r.get("loose")], options.max_new_tokens
    cut = [r for r in wrong if r["finish_reason"] == "length"]
    ended = [r for r in wrong if r["finish_reason"] != "length"]
    empty_advice = "" if chat else " An instruct model needs --chat; --stop sets where an answer ends."
    counts = {
        f"are empty.{empty_advice}": sum(not r["output"].strip() for r in ended),
        f"were cut off at {limit} tokens. Raise --max-new-tokens.": sum(r.get("room", limit) >= limit for r in cut),
        "were cut off because the prompt fills the model's context. Use fewer shots or shorter prompts.": sum(
            r.get("room", limit) < limit for r in cut
        ),
        "ended inside their reasoning, with no answer. Raise --max-new-tokens, or pass --no-enable-thinking.": sum(
            bool(r.get("reasoning")) and not r["content"] for r in wrong
        ),
        "match only apart from case, punctuation or the form of a number, which loose_match alone counts.": sum(
            r.get("loose", False) and not r["exact"] for r in records
        ),
    }
    if options.extract:
        counts["have no match for --extract."] = sum(bool(r["output"].strip()) and not r["prediction"] for r in wrong)
    elif "answer" in records[0]:
        counts["hold the answer among other text. --extract can single it out."] = sum(map(_holds_the_answer, wrong))
    notes = [f"{count} of {len(records)} outputs {what}" for what, count in counts.items() if count]
    return notes + ([] if options.extract or "answer" not in records[0] else _worked_solutions(wrong, len(records)))


def _worked_solutions(wrong: Sequence[Record], count: int) -> list[str]:
    answers = [record["answer"] for record in wrong]
    pattern = next((p for sign, p in _WORKED.items() if 2 * sum(sign in answer for answer in answers) > count), None)
    if not pattern and 2 * sum("\n" in answer or len(answer.split()) > 12 for answer in answers) <= count:
        return []
    example = f", such as --extract '{pattern}'" if pattern else ""
    return [f"The answers look like worked solutions, which an output must match whole. Use --extract{example}."]
