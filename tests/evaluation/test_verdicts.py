"""The error rate and the power of verdicts, by simulation and against scipy."""

import numpy as np
import pytest

from modeling.evaluation.metrics.significance import ERROR_RATE, Pair, holm, paired_tests
from modeling.evaluation.sweep.verdicts import verdicts

stats = pytest.importorskip("scipy.stats")


def judged(base, others):
    """By the metric `margin`, which is a plain mean."""
    base, *others = ([{"margin": value} for value in values] for values in (base, *others))
    return verdicts("margin", base, others)


def found_better(values):
    """For [models, examples], of which the first is the base. It skips the records, which take most of the time."""
    base, *others = np.stack([values, np.ones_like(values)], -1).astype(float)
    tests = paired_tests([Pair.of(base, other) for other in others], ERROR_RATE / len(others))
    return [test.interval(rate)[0] > 0 for test, rate in zip(tests, holm(tests, ERROR_RATE), strict=True)]


IDLE = {
    "half right": lambda generator, shape: generator.random(shape) < generator.beta(0.5, 0.5, shape[1]),
    "seldom right": lambda generator, shape: generator.random(shape) < 0.03,
    "skewed": lambda generator, shape: generator.lognormal(0, 2, shape) + generator.normal(0, 5, shape[1]),
}


@pytest.mark.parametrize("kind", IDLE)
@pytest.mark.parametrize(
    ("checkpoints", "examples", "sweeps"),
    [
        *[(1, 2, 50), (1, 12, 300), (50, 8, 50), (5, 40, 200)],
        *(pytest.param(*size, marks=pytest.mark.slow) for size in [(1, 2000, 100), (20, 200, 100), (50, 2000, 20)]),
    ],
)
def test_at_most_one_sweep_in_twenty_calls_an_idle_checkpoint_better(kind, checkpoints, examples, sweeps):
    generator = np.random.default_rng(0)
    false = sum(any(found_better(IDLE[kind](generator, (checkpoints + 1, examples)))) for _ in range(sweeps))
    assert false <= 0.05 * sweeps


def test_a_gain_of_ten_points_on_500_examples_is_found_among_20_checkpoints():
    generator, hits = np.random.default_rng(0), 0
    for _ in range(60):
        base = generator.random(500) < 0.5
        others = base ^ (generator.random((20, 500)) < 0.15)
        others[0, generator.choice(np.flatnonzero(~others[0]), 50, replace=False)] = True
        hits += found_better(np.vstack([base, others]))[0]
    assert hits >= 54


@pytest.mark.parametrize(
    ("gains", "losses", "count"),
    [(2, 0, 2), (4, 0, 200), (5, 0, 5), (6, 0, 6), (6, 0, 200), (12, 5, 200), (3, 15, 9000)],
)
def test_right_and_wrong_are_judged_as_by_mcnemars_exact_test(gains, losses, count):
    base, other = np.zeros((2, count))
    other[:gains], base[gains : gains + losses] = 1, 1
    ((change, (low, high), word),) = judged(base, [other])
    significant = stats.binomtest(gains, gains + losses).pvalue <= 0.05
    assert word == ("unclear" if not significant else "better" if gains > losses else "worse")
    assert -1 <= low < high <= 1 and low <= change <= high and (low <= 0 <= high) != significant


def test_rounding_is_no_difference():
    assert judged([0.1] * 30, [[0.1 + 1e-16] * 30])[0].word == "unclear"


def test_the_interval_is_paired_and_as_wide_as_the_t_tests():
    generator = np.random.default_rng(0)
    base = generator.normal(0, 10, 2000)
    other = base + generator.normal(0.1, 1, 2000)
    assert judged(base, [other])[0].interval == pytest.approx(
        stats.ttest_rel(other, base).confidence_interval(), abs=3e-3
    )


@pytest.mark.parametrize("seed", range(5))
def test_intervals_agree_with_verdicts_also_for_a_ratio_of_perplexities(seed):
    generator = np.random.default_rng(seed)
    tokens = generator.integers(1, 50, 30)
    base, *others = (
        [{"logprob": -count * (2 + shift + generator.normal(0, 0.2)), "tokens": count} for count in tokens]
        for shift in (0, *np.linspace(-0.4, 0.4, 9))
    )
    results = verdicts("perplexity", base, others)
    for change, (low, high), word in results:
        assert low < change < high and word == ("better" if high < 1 else "worse" if low > 1 else "unclear")
    assert {result.word for result in results} == {"better", "worse", "unclear"}


def test_examples_that_either_row_leaves_out_do_not_count():
    def rows(*values):
        return [{"scores": {"value": value}} for value in values]

    base, gappy = rows(*[0] * 8, 1, None), rows(*[1] * 8, None, 0)
    ((change, interval, word), (_, _, without_any)) = verdicts("value", base, [gappy, rows(*[None] * 10)])
    assert (change, word, without_any) == (1, "better", "no test")
    assert interval == verdicts("value", base[:8], [gappy[:8]])[0].interval


def test_the_turns_of_one_conversation_are_no_independent_evidence():
    def rows(value, turns):
        return [{"exact": value, "turn": 1 + index % turns} for index in range(24)]

    words = [verdicts("exact_match", rows(0, turns), [rows(1, turns)])[0].word for turns in (2, 12)]
    assert words == ["better", "unclear"]
