"""Metrics as ratios of sums over examples, which is what lets one paired test serve them all."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from modeling.arrays import Array

Record: TypeAlias = Mapping[str, Any]


class Metric(NamedTuple):
    """finish(sum of `numerator` / sum of `denominator`), both fields of records. No denominator counts examples."""

    numerator: str
    denominator: str | None = None
    finish: Callable[[Any], Any] | None = None
    by_ratio: bool = False
    """Whether a change is a ratio. A difference of perplexities would show little but the larger one's noise."""
    is_share: bool = False
    """A share of the examples."""
    is_loss: bool = False
    """Less is better."""
    within: str | None = None
    """The field that holds its fields, if the record itself does not."""

    def terms(self, records: Sequence[Record]) -> Array:
        """[examples, 2]: the numerator and the denominator of each."""
        fields = (record[self.within] for record in records) if self.within else records
        pairs = ((field[self.numerator], field[self.denominator] if self.denominator else 1) for field in fields)
        return np.fromiter(pairs, np.dtype((float, 2)), len(records))

    def of_ratio(self, ratio: float) -> float:
        return float(self.finish(ratio) if self.finish else ratio)

    def value(self, records: Sequence[Record]) -> float:
        return self.of_ratio(np.divide(*self.terms(records).sum(0)))

    def change(self, base: Any, other: Any) -> Any:
        return other / base if self.by_ratio else other - base

    def apply_change(self, base: float, change: float) -> float:
        return base * change if self.by_ratio else base + change

    def show_change(self, change: float) -> str:
        return f"x{change:#.4g}" if self.by_ratio else self.show(change, "+")

    def show(self, value: float, sign: str = "") -> str:
        plain = not value or 1e-3 <= abs(value) < 1e6
        return format(value, sign + (".1%" if self.is_share else ".3f" if plain else ".3e"))


METRICS = {
    "perplexity": Metric("logprob", "tokens", lambda mean: np.exp(np.minimum(-mean, 300)), by_ratio=True, is_loss=True),
    "bits_per_byte": Metric("logprob", "bytes", lambda mean: -mean / math.log(2), is_loss=True),
    "accuracy": Metric("correct", is_share=True),
    "accuracy_norm": Metric("correct_norm", is_share=True),
    "exact_match": Metric("exact", is_share=True),
    "loose_match": Metric("loose", is_share=True),
    "margin": Metric("margin"),
    "drift": Metric("kl", "kl_tokens", is_loss=True),
}


def metric_named(name: str, records: Sequence[Record]) -> Metric:
    """A scorer's value, one of `METRICS`, or a vote among samples."""
    if name in records[0].get("scores", ()):
        return Metric(name, within="scores")
    return METRICS.get(name) or Metric(name, is_share=True)


def samples_of(record: Record) -> Sequence[Record]:
    """The samples of a generated answer. Without `samples=`, the record is its only one."""
    return record.get("samples", [record])
