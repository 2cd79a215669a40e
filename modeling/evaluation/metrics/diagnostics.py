"""Notes on wrong outputs that the settings, rather than the model, may be to blame for."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from modeling.evaluation.metrics import matching
from modeling.evaluation.metrics.metric import Record, samples_of

_LONG_ANSWER = "were compared whole with a long answer that marks no final result. Use --extract, --scorer or --judge."


def diagnose(records: Sequence[Record], options: Any) -> list[str]:
    counts, total = Counter[str](), 0
    for record in records:
        for sample in samples_of(record):
            counts.update(_diagnose_sample(sample, options))
            total += 1
    if 2 * counts[_LONG_ANSWER] <= total:
        del counts[_LONG_ANSWER]
    return [f"{count} of {total} outputs {what}" for what, count in counts.items()]


def _diagnose_sample(sample: Record, options: Any) -> Iterator[str]:
    if sample.get("tool_match"):
        return
    if sample.get("loose"):
        if not sample["exact"]:
            yield "match only apart from case, punctuation or the form of a number, which loose_match alone counts."
        return
    if sample.get("cut_by") == "max_new_tokens":
        yield f"were cut off at {options.max_new_tokens} tokens. Raise --max-new-tokens, or leave it out."
    elif sample.get("cut_by") == "cache":
        yield "were cut off because they filled the KV cache. Raise --max-cache-tokens or --memory-fraction."
    elif sample["finish_reason"] == "length":
        yield "were cut off because the prompt fills the model's context, together with the output."
    elif sample["finish_reason"] == "loop":
        yield "were ended in an exact loop."
    elif sample["finish_reason"] == "error":
        yield f"failed: {sample['error']}"
    elif not sample["output"].strip():
        yield "are empty." + " An instruct model needs --chat." * (options.chat is False)
    if sample["reasoning"] and not (sample["content"] or sample["tool_calls"]):
        yield "ended inside their reasoning, with no answer."
    if "tool_match" in sample:
        yield from ["make no well-formed tool call, where their answer has one."] * (not sample["tool_calls"])
    elif "answer" in sample and sample["tool_calls"]:
        yield "call a tool where their answer does not."
    elif options.extract:
        yield from ["have no match for --extract."] * (bool(sample["output"].strip()) and not sample["prediction"])
    elif "answer" in sample:
        yield from ["hold the answer among other text. --extract can single it out."] * _holds_the_answer(sample)
        yield from [_LONG_ANSWER] * (matching.is_worked(sample["answer"]) and not (options.scorer or options.judge))
    if "exact" in sample and not matching.has_math_verify() and matching.is_latex(sample["prediction"]):
        yield f"hold LaTeX, which was compared as text. To compare its value: {matching.MATH_EXTRA}"


def _holds_the_answer(sample: Record) -> bool:
    said, answers = " ".join(matching.words(sample["prediction"])), map(matching.words, sample["answer"].split(" | "))
    return any(answer and f" {' '.join(answer)} " in f" {said} " for answer in answers)
