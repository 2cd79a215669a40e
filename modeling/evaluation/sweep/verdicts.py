"""Whether each row of a sweep is better or worse than the first."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from modeling.arrays import Array
from modeling.evaluation.metrics.metric import Metric, Record, metric_named, samples_of
from modeling.evaluation.metrics.significance import ERROR_RATE, Pair, Test, holm, paired_tests

CUT_OFF, NO_TEST = "cut off", "no test"


class Verdict(NamedTuple):
    change: float
    interval: tuple[float, float] | None
    word: str


def verdicts(
    metric_name: str, base: Sequence[Record], others: Sequence[Sequence[Record]], error_rate: float = ERROR_RATE
) -> list[Verdict]:
    """Among `others` that do not differ from `base`, the chance of any "better" or "worse" is at most `error_rate`."""
    if not others:
        return []
    metric = metric_named(metric_name, base)
    base_terms, smallest_rate = metric.terms(base), error_rate / len(others)
    tests = paired_tests([Pair.of(base_terms, metric.terms(other)) for other in others], smallest_rate)
    found = []
    for other, test, rate in zip(others, tests, holm(tests, error_rate), strict=True):
        change, word = metric.change(metric.value(base), metric.value(other)), "unclear"
        interval = _interval(metric, np.divide(*base_terms.sum(0)), test, rate) if len(base) > 1 else None
        if interval and test.rejects(rate):
            is_better = (interval[0] > metric.change(1, 1)) != metric.is_loss
            winner, loser = (other, base) if is_better else (base, other)
            word = "better" if is_better else "worse"
            word = CUT_OFF if _depends_on_token_limit(metric, winner, loser, rate, smallest_rate) else word
        found.append(Verdict(change, interval, word))
    return found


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
    metric: Metric, winner: Sequence[Record], loser: Sequence[Record], rate: float, smallest_rate: float
) -> bool:
    """Whether the verdict would be another if the loser's outputs that were cut off had gone on to be right."""
    if metric.is_loss or "finish_reason" not in samples_of(loser[0])[0]:
        return False
    cut: Array = np.fromiter(map(_share_cut_off, loser), float)
    if not cut.any():
        return False
    winner_terms, best_case = metric.terms(winner), metric.terms(loser)
    best, worst = max(winner_terms[:, 0].max(), best_case[:, 0].max()), best_case[:, 0].min()
    is_vote = metric.numerator.startswith(("pass@", "majority")) and metric.numerator != "pass@1"
    best_case[:, 0] = np.minimum(best_case[:, 0] + (np.ceil(cut) if is_vote else cut) * (best - worst), best)
    (test,) = paired_tests([Pair.of(best_case, winner_terms)], smallest_rate)
    return not (test.rejects(rate) and test.pair.differences.sum() > 0)


def _share_cut_off(record: Record) -> float:
    samples = samples_of(record)
    return sum("cut_by" in sample for sample in samples) / len(samples)
