"""Paired permutation tests, with Holm's correction and the intervals that agree with them.

If a checkpoint is no better than the base, swapping the two within any subset of the examples changes nothing. So the
p-value of a gain is the share of subsets whose mean difference is not above zero, and the quantiles of those means
are the changes that the test does not reject (Hartigan, 1969). For right and wrong this is McNemar's exact test.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from modeling.arrays import Array

ERROR_RATE = 0.05
"""The chance of a false verdict in a whole sweep, for "better" and "worse" together."""
_BLOCKS = 4096
"""More examples than this are swapped in so many blocks, which is as exact and bounds the cost."""
_SUBSETS_AT_ONCE = 512
_ROUNDING = 1e-12
"""Values that differ by no more than this share are equal."""


class Pair(NamedTuple):
    """The differences of two models by example, which sum to the change of the metric, and the examples' weights."""

    differences: Array
    weights: Array
    examples: int
    bounded: bool
    """Whether both models' values all lie between 0 and 1, so that the metric is a share."""

    @classmethod
    def of(cls, base: Array, other: Array) -> "Pair":
        """From the [examples, 2] numerators and denominators of a metric."""
        (base_total, other_total), count = (base[:, 1].sum(), other[:, 1].sum()), len(base)
        differences = other[:, 0] / other_total - base[:, 0] / base_total
        differences[np.abs(differences) <= _ROUNDING * np.abs(base[:, 0] / base_total)] = 0
        weights = (base[:, 1] / base_total + other[:, 1] / other_total) / 2
        blocks = np.random.default_rng(0).permutation(count) % _BLOCKS
        bounded = all(((terms[:, 0] >= 0) & (terms[:, 0] <= 1) & (terms[:, 1] == 1)).all() for terms in (base, other))
        return cls(np.bincount(blocks, differences), np.bincount(blocks, weights), count, bounded)


class Test(NamedTuple):
    pair: Pair
    subset_means: Array
    """Sorted, without the empty subsets."""
    empty_subsets: int
    """The empty subset swaps nothing, and so counts against every change."""

    @property
    def subsets(self) -> int:
        return len(self.subset_means) + self.empty_subsets

    @property
    def tail(self) -> int:
        """How many subsets speak against the likelier direction of change."""
        return self.empty_subsets + int(min((self.subset_means <= 0).sum(), (self.subset_means >= 0).sum()))

    def rejects(self, error_rate: float) -> bool:
        return self.tail <= self._allowed(error_rate)

    def interval(self, error_rate: float) -> tuple[float, float]:
        """The changes that are not rejected. It leaves out zero exactly if the test `rejects`."""
        idx = self._allowed(error_rate) - self.empty_subsets
        low, high = (self.subset_means[idx], self.subset_means[-1 - idx]) if idx >= 0 else (-math.inf, math.inf)
        if self.pair.bounded:
            # Where all examples agree, the means have no spread. Yet so large a share of others may have been missed.
            unseen = 1 - (error_rate / 2) ** (1 / self.pair.examples)
            seen = (1 - unseen) * self.pair.differences.sum()
            low = low if seen - unseen <= 0 < low else max(min(low, seen - unseen), -1)
            high = high if high < 0 <= seen + unseen else min(max(high, seen + unseen), 1)
        return float(low), float(high)

    def _allowed(self, error_rate: float) -> int:
        return math.floor(error_rate / 2 * self.subsets)


def paired_tests(pairs: Sequence[Pair], smallest_error_rate: float) -> list[Test]:
    """Tests on the same examples. They take all subsets if those are few, or else enough for that error rate."""
    size, wanted = len(pairs[0].weights), max(math.ceil(20 / smallest_error_rate), 1 << 13)
    columns = np.stack([pair.differences for pair in pairs] + [pair.weights for pair in pairs], 1)
    if size <= math.log2(wanted):
        sums = (np.arange(1 << size)[:, None] >> np.arange(size) & 1) @ columns
    else:
        generator, shape = np.random.default_rng(1), (_SUBSETS_AT_ONCE, -(-size // 8))
        draws = (generator.integers(256, size=shape, dtype=np.uint8) for _ in range(0, wanted, _SUBSETS_AT_ONCE))
        sums = np.concatenate([np.unpackbits(draw, 1, size).astype(float) @ columns for draw in draws])
        sums[0] = 0
    tests = []
    for pair, differences, weights in zip(pairs, sums.T[: len(pairs)], sums.T[len(pairs) :], strict=True):
        differences = np.where(np.abs(differences) < 1e-10 * np.abs(pair.differences).sum(), 0, differences)
        filled = weights > 0
        tests.append(Test(pair, np.sort(differences[filled] / weights[filled]), int((~filled).sum())))
    return tests


def holm(tests: Sequence[Test], error_rate: float) -> list[float]:
    """The error rate at which to judge each test, so that the chance of any false rejection is at most `error_rate`."""
    rates, unrejected = [0.0] * len(tests), len(tests)
    for index in sorted(range(len(tests)), key=lambda index: tests[index].tail / tests[index].subsets):
        rates[index] = error_rate / unrejected
        unrejected -= tests[index].rejects(rates[index])
    return rates
