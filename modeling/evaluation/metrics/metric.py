"""Metrics as ratios of sums over examples, which is what lets one paired test serve them all."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from modeling.arrays import Array

Record: TypeAlias = Mapping[str, Any]
Metrics: TypeAlias = tuple[dict[str, float], dict[Any, dict[str, float]]]
"""The values over all records, and for each group."""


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
    is_of_corpus: bool = False
    """It is no sum over the examples, as BLEU is none."""

    def terms(self, records: Sequence[Record]) -> Array:
        """[examples, 2]: the numerator and the denominator of each. Both are 0 where the metric leaves it out."""
        return np.fromiter(map(self.terms_of, records), np.dtype((float, 2)), len(records))

    def terms_of(self, record: Record) -> Sequence[float]:
        value = (record[self.within] if self.within else record).get(self.numerator)
        if value is None or self.is_of_corpus:
            return 0, 0
        if "aggregations" in record and self.within:
            weight = record["aggregations"][self.numerator]["weight"]
            return [weight * term for term in (value if isinstance(value, list) else (value, 1))]
        return value, record[self.denominator] if self.denominator else 1

    def of_ratio(self, ratio: float) -> float:
        return float(self.finish(ratio) if self.finish else ratio)

    def value(self, records: Sequence[Record]) -> float:
        return self.of_terms(self.terms(records))

    def of_terms(self, terms: Array) -> float:
        """NaN if all examples are left out."""
        numerator, denominator = terms.sum(0)
        return self.of_ratio(numerator / denominator) if denominator else math.nan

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
    "tool_match": Metric("tool_match", is_share=True),
    "tool_accuracy": Metric("tool_accuracy", is_share=True),
    "tool_abstain": Metric("tool_abstain", is_share=True),
    "judge": Metric("judge"),
    "win_rate": Metric("win_rate", is_share=True),
    "margin": Metric("margin"),
    "drift": Metric("kl", "kl_tokens", is_loss=True),
}
AGGREGATIONS = {
    "mean": Metric(""),
    "perplexity": METRICS["perplexity"],
    "weighted_perplexity": METRICS["perplexity"],
    "bits_per_byte": METRICS["bits_per_byte"],
}
"""The aggregation functions of lm-eval that are ratios of sums."""


def metric_named(name: str, records: Sequence[Record]) -> Metric:
    """A value of lm-eval or of a scorer, one of `METRICS`, or a vote among samples."""
    if "aggregations" in records[0] and name != "drift":
        how = next(record["aggregations"][name] for record in records if name in record["aggregations"])
        return AGGREGATIONS.get(how["function"], Metric("", is_of_corpus=True))._replace(
            numerator=name,
            within="scores",
            is_share=name.startswith(("acc", "exact_match")),
            is_loss=not how["higher_is_better"],
        )
    if name in records[0].get("scores", ()):
        return Metric(name, within="scores")
    return METRICS.get(name) or Metric(name, is_share=True)


def aggregate(names: Iterable[str], records: Sequence[Record]) -> Metrics:
    """A metric that leaves out all the examples, or all of a group, is not listed there."""
    members: dict[Any, list[int]] = {}
    for index, record in enumerate(records if "group" in records[0] else ()):
        members.setdefault(record["group"], []).append(index)
    order = sorted(members, key=lambda group: (group is None, isinstance(group, str), group))
    overall, groups = dict[str, float](), {group: dict[str, float]() for group in order}
    for name in names:
        metric = metric_named(name, records)
        terms = metric.terms(records)
        for values, chosen in ((overall, terms), *((groups[group], terms[members[group]]) for group in order)):
            if chosen[:, 1].any():
                values[name] = metric.of_terms(chosen)
    return overall, groups


def mean_of_scored(values: Iterable[float | None]) -> float | None:
    scored = [value for value in values if value is not None]
    return sum(scored) / len(scored) if scored else None


def samples_of(record: Record) -> Sequence[Record]:
    """The samples of a generated answer. Without `samples=`, the record is its only one."""
    return record.get("samples", [record])
