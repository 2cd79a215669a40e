"""The result of a sweep or a comparison: each row beside the first."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modeling.cache.layout import format_bytes
from modeling.errors import unknown
from modeling.evaluation.metrics.metric import Metric, Record, metric_named
from modeling.evaluation.metrics.significance import ERROR_RATE
from modeling.evaluation.sweep.verdicts import CUT_OFF, NO_TEST
from modeling.evaluation.tables import aligned, group_name, metric_cell

REQUIREMENTS = {"better": ("better",), "not-worse": ("better", "unclear")}
"""The verdicts that meet each."""
_PERFORMANCE: dict[str, tuple[str, Callable[[float], str]]] = {
    "weight_bytes": ("weights", format_bytes),
    "cache_bytes_per_token": ("KV cache/token", format_bytes),
    "prefill_tokens_per_second": ("prefill tok/s", "{:,.0f}".format),
    "decode_tokens_per_second": ("decode tok/s", "{:,.0f}".format),
    "tokens_per_step": ("tokens/step", "{:.2f}".format),
}


@dataclass(frozen=True)
class SweepRow:
    """`change` and `interval` are of the sweep's metric: this value minus the base's, or for perplexity, over it."""

    name: str
    step: int
    metrics: dict[str, float]
    change: float | None
    interval: tuple[float, float] | None
    verdict: str
    """"better" or "worse" where the interval leaves out "no change", else "unclear". Empty for the base.

    "cut off" takes the place of either where it hangs on outputs that a token limit ended.
    "incomplete" hangs on judgements that failed. "no test" is for a metric of a whole corpus, such as BLEU.
    """
    examples: Sequence[Record] = field(repr=False)
    groups: dict[Any, dict[str, float]] = field(default_factory=dict)
    """The metrics for each value of the column `group_by`."""
    performance: dict[str, float] = field(default_factory=dict)
    """In a comparison: `weight_bytes`, `cache_bytes_per_token`, and `prefill_` and `decode_tokens_per_second`.

    With a drafter, in a sweep too: `tokens_per_step`.
    """
    has_enough_examples: bool = True
    """False where they are too few for any verdict but "unclear"."""

    @property
    def is_bounded(self) -> bool:
        """False where the examples are too few to bound the change."""
        return self.interval is not None and math.isfinite(self.interval[1])


@dataclass(frozen=True)
class Sweep:
    """`rows` starts with the base or the first model. `failures` has the reason for each that was not evaluated."""

    run: str
    base: str
    task: str
    metric: str
    rows: list[SweepRow]
    failures: dict[str, str]
    notes: list[str]
    report: Path
    prompt_format: str
    """How the rows were asked: "chat", through the chat template; "raw"; or in a comparison "mixed"."""
    removed: list[str]
    """The rows whose folders are gone."""
    row_kind: str = "checkpoint"
    """In a comparison it is "model", and a row's `step` is its place in the list."""

    @property
    def best(self) -> SweepRow:
        """The earliest among equals, so a checkpoint that only matches the base does not count as better."""
        return (min if metric_of(self).is_loss else max)(self.rows, key=lambda row: row.metrics[self.metric])

    @property
    def asked(self) -> str:
        """The task, with its prompt format."""
        return self.task + ", raw text" * (self.prompt_format == "raw")

    def meets(self, requirement: str) -> bool:
        """Whether the last row is "better" than the first, or "not-worse". It is neither if any row failed.

        Where the examples are too few for a verdict, a row whose value has fallen does not pass as not worse.
        """
        if requirement not in REQUIREMENTS:
            raise unknown("requirement", requirement, REQUIREMENTS)
        last, metric = self.rows[-1], metric_of(self)
        if self.failures or last.change is None or last.verdict not in REQUIREMENTS[requirement]:
            return False
        return last.has_enough_examples or (last.change - metric.change(1, 1)) * (-1 if metric.is_loss else 1) >= 0

    def headline(self) -> str:
        best, base, show = self.best, self.rows[0], metric_of(self).show
        reference = f"the {base.name}" if base.name in ("base", "baseline") else base.name
        cut_off = ", ".join(row.name for row in self.rows if row.verdict == CUT_OFF)
        limit = f" A token limit cut off enough outputs to decide the verdict on {cut_off}." if cut_off else ""
        if best is base:
            value = show(base.metrics[self.metric])
            return f"No {self.row_kind} beats {reference}, whose {self.metric} is {value}.{limit}"
        values = f"{self.metric} {show(best.metrics[self.metric])} against {show(base.metrics[self.metric])}"
        chance = "" if best.verdict in ("better", CUT_OFF) else " The difference could be chance."
        gone = " Its folder is gone." if best.name in self.removed else ""
        return f"{best.name} is best: {values} for {reference}.{chance}{gone}{limit}"

    def table(self) -> list[list[str]]:
        """The cells as text, with the header first."""
        show, best = metric_of(self).show_change, self.best
        names = sorted(self.rows[0].metrics, key=lambda name: name != self.metric)
        steps = ["step"] * (self.row_kind == "checkpoint")
        measured = {
            key: column for key, column in _PERFORMANCE.items() if any(key in row.performance for row in self.rows)
        }
        titles = [title for title, _ in measured.values()]
        cells = [[self.row_kind, *steps, *names, "change", f"{1 - ERROR_RATE:.0%} interval", *titles, "verdict"]]
        for row in self.rows:
            unbounded = "" if row.verdict in ("", NO_TEST) else "too few examples"
            labels = [row.verdict, "best" * (row is best), "removed" * (row.name in self.removed)]
            cells.append(
                [
                    row.name,
                    *[str(row.step)] * len(steps),
                    *(metric_cell(name, row.metrics, row.examples) for name in names),
                    "" if row.change is None else show(row.change),
                    " to ".join(map(show, row.interval or ())) if row.is_bounded else unbounded,
                    *(
                        text(row.performance[key]) if key in row.performance else ""
                        for key, (_, text) in measured.items()
                    ),
                    ", ".join(filter(None, labels)),
                ]
            )
        return cells

    def group_table(self) -> list[list[str]]:
        """As text, with the header first: the compared metric for each group and row. Empty without groups."""
        sizes = Counter(record.get("group") for record in self.rows[0].examples) if self.rows[0].groups else {}
        cells = [
            [
                group_name(group),
                f"{sizes[group]:,}",
                *(metric_cell(self.metric, row.groups[group], row.examples) for row in self.rows),
            ]
            for group in self.rows[0].groups
        ]
        return cells and [[f"{self.metric} by group", "examples", *(row.name for row in self.rows)], *cells]

    def to_dict(self) -> dict[str, Any]:
        """Everything but the examples, for JSON. An interval without bounds is None."""
        rows = [{name: value for name, value in vars(row).items() if name != "examples"} for row in self.rows]
        rows = [
            shown | {"interval": row.interval if row.is_bounded else None}
            for row, shown in zip(self.rows, rows, strict=True)
        ]
        return {"version": 1, **vars(self), "rows": rows, "best": self.best.name, "report": str(self.report)}

    def __str__(self) -> str:
        failures = [f"{name} failed: {reason}" for name, reason in self.failures.items()]
        groups = [*aligned(table, words_last=False), ""] if (table := self.group_table()) else []
        return "\n".join([self.asked, "", *aligned(self.table()), "", *groups, self.headline(), *failures])


def metric_of(sweep: Sweep) -> Metric:
    """The metric that a sweep compares."""
    return metric_named(sweep.metric, sweep.rows[0].examples)


@dataclass(frozen=True)
class Sweeps(Mapping[str, Sweep]):
    """One run, or one list of models, on several data files: a `Sweep` for each, by name, with one report."""

    sweeps: dict[str, Sweep]
    report: Path

    def __getitem__(self, name: str) -> Sweep:
        return self.sweeps[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.sweeps)

    def __len__(self) -> int:
        return len(self.sweeps)

    @property
    def failures(self) -> dict[str, str]:
        return {f"{row} on {name}": why for name, sweep in self.items() for row, why in sweep.failures.items()}

    @property
    def notes(self) -> list[str]:
        named = ((name, note) for name, sweep in self.items() for note in sweep.notes)
        return [note if note.startswith(f"{name}:") else f"{name}: {note}" for name, note in named]

    def table(self) -> list[list[str]]:
        """As text, with the header first: each row's value and verdict on each file."""
        steps = {row.name: row.step for sweep in self.values() for row in sweep.rows}
        columns = (cell for name, sweep in self.items() for cell in (f"{name}: {sweep.metric}", "verdict"))
        cells = [[next(iter(self.values())).row_kind, *columns]]
        for name in sorted(steps, key=steps.__getitem__):
            cells.append([name])
            for sweep in self.values():
                row = next((row for row in sweep.rows if row.name == name), None)
                cells[-1] += (
                    [metric_cell(sweep.metric, row.metrics, row.examples), row.verdict] if row else ["", "failed"]
                )
        return cells

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": 1,
            "sweeps": {name: sweep.to_dict() for name, sweep in self.items()},
            "report": str(self.report),
        }

    def __str__(self) -> str:
        return "\n\n".join([*(f"{name}: {sweep}" for name, sweep in self.items()), "\n".join(aligned(self.table()))])
