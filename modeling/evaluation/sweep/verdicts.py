"""Whether each row of a sweep is better or worse than the first."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from modeling.arrays import Array
from modeling.evaluation.metrics.metric import Metric, Record, metric_named, samples_of
from modeling.evaluation.metrics.significance import ERROR_RATE, Pair, Test, holm, paired_tests

CUT_OFF, INCOMPLETE, NO_TEST = "cut off", "incomplete", "no test"


class Verdict(NamedTuple):
    change: float | None
    interval: tuple[float, float] | None
    word: str


def verdicts(
    metric_name: str, base: Sequence[Record], others: Sequence[Sequence[Record]], error_rate: float = ERROR_RATE
) -> list[Verdict]:
    """Among `others` that do not differ from `base`, the chance of any "better" or "worse" is at most `error_rate`.

    Each is compared on the examples that the metric counts for both.
    """
    if not others:
        return []
    metric, smallest_rate = metric_named(metric_name, base), error_rate / len(others)
    base_terms, conversations = metric.terms(base), _conversations(base)
    paired = [_paired(base_terms, metric.terms(other), conversations) for other in others]
    tests: dict[int, Test] = {}
    for size in {len(terms) for terms, _ in paired} - {0}:
        pairs = {index: Pair.of(*terms) for index, terms in enumerate(paired) if len(terms[0]) == size}
        tests |= zip(pairs, paired_tests(list(pairs.values()), smallest_rate), strict=True)
    found = [Verdict(None, None, NO_TEST)] * len(others)
    for (index, test), rate in zip(tests.items(), holm(list(tests.values()), error_rate), strict=True):
        before, after = paired[index]
        change, word = metric.change(metric.of_terms(before), metric.of_terms(after)), "unclear"
        interval = _interval(metric, np.divide(*before.sum(0)), test, rate) if len(before) > 1 else None
        if interval and test.rejects(rate):
            is_better = (interval[0] > metric.change(1, 1)) != metric.is_loss
            winner, loser = (others[index], base) if is_better else (base, others[index])
            word = "better" if is_better else "worse"
            if _depends_on_token_limit(metric, winner, loser, conversations, rate, smallest_rate):
                word = CUT_OFF
        if metric_name == "win_rate" and _depends_on_failures(metric, others[index], word, rate, smallest_rate):
            word = INCOMPLETE
        found[index] = Verdict(change, interval, word)
    return found


def can_be_tested(metric_name: str, base: Sequence[Record], other: Sequence[Record], error_rate: float) -> bool:
    """Whether there would be a verdict if all the examples agreed."""
    metric = metric_named(metric_name, base)
    return 0.5 ** len(_paired(metric.terms(base), metric.terms(other), _conversations(base))[0]) <= error_rate / 2


def _conversations(records: Sequence[Record]) -> Array:
    """A number for each record, which the turns of one conversation share."""
    return np.cumsum([record.get("turn", 1) == 1 for record in records])


def _depends_on_failures(
    metric: Metric, records: Sequence[Record], word: str, rate: float, smallest_rate: float
) -> bool:
    """Whether the judgements that failed could have undone a verdict, or made a row worse that has none.

    They may not fail at random: a long answer is the likeliest not to fit the judge's context.
    """
    if not any("judge_error" in sample for record in records for sample in samples_of(record)):
        return False
    terms = metric.terms(records)
    terms[terms[:, 1] == 0] = (word == "worse", 1)
    draws = np.tile([0.5, 1], (len(terms), 1))
    (test,) = paired_tests([Pair.of(*_paired(draws, terms, _conversations(records)))], smallest_rate)
    imputed = ("worse", "better")[bool(test.pair.differences.sum() > 0)] if test.rejects(rate) else "unclear"
    return word != CUT_OFF and imputed != word


def _paired(first: Array, second: Array, conversations: Array) -> tuple[Array, Array]:
    """The terms of the examples that both have. The turns of a conversation are not independent, so they are summed."""
    both = (first[:, 1] > 0) & (second[:, 1] > 0)
    starts = np.unique(conversations[both], return_index=True)[1]
    return np.add.reduceat(first[both], starts), np.add.reduceat(second[both], starts)


def _interval(metric: Metric, base_ratio: float, test: Test, rate: float) -> tuple[float, float]:
    """The test's interval, as changes of the metric."""
    ends = test.interval(rate)
    if math.isinf(ends[0]):
        return 0.0 if metric.by_ratio else -math.inf, math.inf
    if metric.finish:
        low, high = sorted(
            metric.change(metric.of_ratio(base_ratio), metric.of_ratio(base_ratio + end)) for end in ends
        )
        return low, high
    return ends


def _depends_on_token_limit(
    metric: Metric,
    winner: Sequence[Record],
    loser: Sequence[Record],
    conversations: Array,
    rate: float,
    smallest_rate: float,
) -> bool:
    """Whether the verdict would be another if the loser's outputs that were cut off had gone on to be right."""
    if metric.is_loss or "finish_reason" not in samples_of(loser[0])[0]:
        return False
    cut: Array = np.fromiter(map(_share_cut_off, loser), float)
    if not cut.any():
        return False
    winner_terms, best_case = metric.terms(winner), metric.terms(loser)
    winners, losers = (terms[terms[:, 1] > 0, 0] for terms in (winner_terms, best_case))
    best, worst = max(winners.max(), losers.max()), losers.min()
    is_vote = metric.numerator.startswith(("pass@", "majority")) and metric.numerator != "pass@1"
    best_case[:, 0] = np.minimum(best_case[:, 0] + (np.ceil(cut) if is_vote else cut) * (best - worst), best)
    (test,) = paired_tests([Pair.of(*_paired(best_case, winner_terms, conversations))], smallest_rate)
    return not (test.rejects(rate) and test.pair.differences.sum() > 0)


def _share_cut_off(record: Record) -> float:
    samples = samples_of(record)
    return sum("cut_by" in sample for sample in samples) / len(samples)
