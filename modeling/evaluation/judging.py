"""Puts a task's outputs before a judge, and its verdicts into the records and the store."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from typing import Any

from tqdm.auto import tqdm

from modeling.api.language_model import LanguageModel
from modeling.evaluation.data.examples import Example
from modeling.evaluation.metrics.judge import Judge, Judgement
from modeling.evaluation.metrics.judge_prompts import GRADE, PREFERENCE, Question, answer_of, material
from modeling.evaluation.metrics.metric import Record, mean_of_scored, samples_of
from modeling.evaluation.metrics.scorers import ScorerError
from modeling.evaluation.spool import batched, spooled
from modeling.evaluation.store import Store, digest
from modeling.evaluation.tasks.task import Task
from modeling.parallel.process_group import Ranks

_OUTAGE = 500
"""So many failed calls in a row end the work."""
_EXAMPLES_AT_ONCE = 4096


class Judging:
    """Adds a judge's verdicts to records. Each judgement is stored when it comes, and never asked for again."""

    def __init__(self, judge: Judge, store: Store, all_ranks: Ranks, progress: bool) -> None:
        self._judge, self._store, self._all_ranks = judge, store, all_ranks
        self._key, self._progress = judge.key(), progress and all_ranks.rank == 0
        self._is_local = isinstance(judge.model, LanguageModel)
        added: Any = judge.model.tokenizer.added_tokens_decoder if isinstance(judge.model, LanguageModel) else {}
        self._special_tokens = [token.content for token in added.values() if token.special]
        self._has_answered = False

    def graded(self, task: Task, records: Sequence[Record]) -> Sequence[Record]:
        """The records with the metric `judge`."""

        def questions(example: Example, sample: Record, _: Record) -> list[dict[str, Any]]:
            return [material(example, task.variables.get("tools"), {"answer": sample})]

        def grade(found: Sequence[Judgement]) -> dict[str, Any]:
            return {"judge": float(found[0]["verdict"]), "judge_reason": found[0]["reason"]}

        return self._judged(GRADE, "judge", questions, grade, task.examples, records, records)

    def against(self, task: Task, records: Sequence[Record], first: Sequence[Record]) -> Sequence[Record]:
        """The records with the metric `win_rate` over those of `first`. Equal answers are a tie, with no question."""

        def questions(example: Example, sample: Record, rival: Record) -> list[dict[str, Any]]:
            orders = ((rival, sample), (sample, rival)) if answer_of(sample) != answer_of(rival) else ()
            return [material(example, task.variables.get("tools"), {"A": a, "B": b}) for a, b in orders]

        def win_rate(found: Sequence[Judgement]) -> dict[str, Any]:
            if not found:
                return {"win_rate": 0.5}
            as_b, as_a = ({"a": 1, "tie": 0.5, "b": 0}[judgement["verdict"]] for judgement in found)
            reason = f"With this answer as B: {found[0]['reason']}\n\nWith this answer as A: {found[1]['reason']}"
            return {"win_rate": (as_a + 1 - as_b) / 2, "judge_reason": reason}

        return self._judged(PREFERENCE, "win_rate", questions, win_rate, task.examples, records, first)

    def _judged(
        self,
        question: Question,
        metric: str,
        questions: Callable[[Example, Record, Record], list[dict[str, Any]]],
        conclude: Callable[[Sequence[Judgement]], dict[str, Any]],
        *columns: Sequence[Any],
    ) -> Sequence[Record]:
        """`columns` are the examples, their records and those of the rival. Each sample gets its `questions`."""

        def prompts_of(example: Example, record: Record, rival: Record) -> list[list[str]]:
            return [
                [
                    question.prompt(self._judge.rubric, shown, self._special_tokens)
                    for shown in questions(example, *pair)
                ]
                for pair in zip(samples_of(record), samples_of(rival), strict=True)
            ]

        def fields(found: Sequence[Judgement]) -> dict[str, Any]:
            error = next((judgement["error"] for judgement in found if "error" in judgement), None)
            return {metric: None, "judge_error": error} if error else conclude(found)

        def records() -> Iterator[Record]:
            for window in batched(zip(*columns, strict=True), _EXAMPLES_AT_ONCE):
                asked = [prompts_of(*entry) for entry in window]
                found = self._judgements(question, [p for of_record in asked for prompts in of_record for p in prompts])
                for (_, record, _), of_record in zip(window, asked, strict=True):
                    added = [fields([found[prompt] for prompt in prompts]) for prompts in of_record]
                    if "samples" not in record:
                        yield {**record, **added[0]}
                    else:
                        samples = [{**sample, **more} for sample, more in zip(record["samples"], added, strict=True)]
                        yield {**record, metric: mean_of_scored(more[metric] for more in added), "samples": samples}

        return spooled(records())

    def _judgements(self, question: Question, prompts: Sequence[str]) -> dict[str, Judgement]:
        """Of several ranks, all run a local model, and only the first calls a function."""
        keys = {prompt: bytes.fromhex(digest(prompt)) for prompt in prompts}
        stored: dict[bytes, Any] = self._all_ranks.gather("judge", self._store.get(self._key, keys.values()))[0]
        self._has_answered |= bool(stored)
        if stored and self._progress:
            tqdm.write(
                f"{len(stored):,} of {len(keys):,} judgements are stored, and are not asked for again.", sys.stderr
            )
        with self._all_ranks.fail_together("judge"):
            if self._is_local or self._all_ranks.rank == 0:
                stored |= self._ask(question, {key: prompt for prompt, key in keys.items() if key not in stored})
        stored = self._all_ranks.gather("judge", stored)[0]
        return {prompt: stored[key] for prompt, key in keys.items()}

    def _ask(self, question: Question, prompts: dict[bytes, str]) -> dict[bytes, Judgement]:
        """A judge that fails from the start, as with a wrong API key, or for long, is given up on."""
        keys, found, failures_in_a_row = list(prompts), dict[bytes, Judgement](), 0
        patience = len(keys) if self._is_local else min(len(keys), max(2 * self._judge.concurrency, 32))
        with (
            tqdm(
                total=len(keys), desc="judging", unit="call", leave=False, disable=not (self._progress and keys)
            ) as bar,
            closing(self._judge.ask(question, list(prompts.values()))) as answers,  # type: ignore[type-var]
        ):
            for finished in answers:
                found |= {keys[index]: judgement for index, judgement in finished.items()}
                good = [(self._key, keys[index], each) for index, each in finished.items() if "error" not in each]
                self._store.put(good)
                self._has_answered |= bool(good)
                bar.update(len(finished))
                failures_in_a_row = 0 if good else failures_in_a_row + len(finished)
                is_outage = failures_in_a_row >= _OUTAGE and not self._is_local
                if is_outage or (not self._has_answered and failures_in_a_row >= patience):
                    error = next(iter(finished.values()))["error"].rstrip(".")
                    raise ScorerError(f"The judge failed on {failures_in_a_row} questions in a row. {error}.")
        return found
