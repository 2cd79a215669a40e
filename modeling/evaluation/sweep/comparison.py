"""The result of a sweep: each checkpoint beside the base."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modeling.evaluation.metrics.metric import Metric, Record, metric_named
from modeling.evaluation.metrics.significance import ERROR_RATE
from modeling.evaluation.sweep.verdicts import CUT_OFF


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
    """
    examples: Sequence[Record] = field(repr=False)

    @property
    def is_bounded(self) -> bool:
        """False where the examples are too few to bound the change."""
        return self.interval is not None and math.isfinite(self.interval[1])


@dataclass(frozen=True)
class Sweep:
    """`rows` starts with the base. `failures` has the reason for each checkpoint that could not be evaluated."""

    run: str
    base: str
    task: str
    metric: str
    rows: list[SweepRow]
    failures: dict[str, str]
    notes: list[str]
    report: Path
    form: str
    """How all rows were asked: "chat", through the chat template, or "raw"."""
    removed: list[str]
    """The rows whose folders are gone."""

    @property
    def best(self) -> SweepRow:
        """The earliest among equals, so a checkpoint that only matches the base does not count as better."""
        return (min if metric_of(self).is_loss else max)(self.rows, key=lambda row: row.metrics[self.metric])

    @property
    def asked(self) -> str:
        """The task, with its form."""
        return self.task + ", raw text" * (self.form == "raw")

    def headline(self) -> str:
        best, base, show = self.best, self.rows[0], metric_of(self).show
        reference = f"the {base.name}" if base.name in ("base", "baseline") else base.name
        cut_off = ", ".join(row.name for row in self.rows if row.verdict == CUT_OFF)
        limit = f" A token limit cut off enough outputs to decide the verdict on {cut_off}." if cut_off else ""
        if best is base:
            return f"No checkpoint beats {reference}, whose {self.metric} is {show(base.metrics[self.metric])}.{limit}"
        values = f"{self.metric} {show(best.metrics[self.metric])} against {show(base.metrics[self.metric])}"
        doubt = "" if best.verdict in ("better", CUT_OFF) else " The difference could be chance."
        gone = " Its folder is gone." if best.name in self.removed else ""
        return f"{best.name} is best: {values} for {reference}.{doubt}{gone}{limit}"

    def table(self) -> list[list[str]]:
        """The cells as text, with the header first."""
        show, best = metric_of(self).show_change, self.best
        names = sorted(self.rows[0].metrics, key=lambda name: name != self.metric)
        cells = [["checkpoint", "step", *names, "change", f"{1 - ERROR_RATE:.0%} interval", "verdict"]]
        for row in self.rows:
            cells.append(
                [
                    *(row.name, str(row.step), *(_cell(row, name) for name in names)),
                    "" if row.change is None else show(row.change),
                    " to ".join(map(show, row.interval or ()))
                    if row.is_bounded
                    else "too few examples" * bool(row.verdict),
                    ", ".join(
                        filter(None, [row.verdict, "best" * (row is best), "removed" * (row.name in self.removed)])
                    ),
                ]
            )
        return cells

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
        return "\n".join([self.asked, "", *_aligned(self.table()), "", self.headline(), *failures])


def metric_of(sweep: Sweep) -> Metric:
    """The metric that a sweep compares."""
    return metric_named(sweep.metric, sweep.rows[0].examples)


@dataclass(frozen=True)
class Sweeps(Mapping[str, Sweep]):
    """One run on several data files: a `Sweep` for each, by name, with one report."""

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
        return [f"{name}: {note}" for name, sweep in self.items() for note in sweep.notes]

    def table(self) -> list[list[str]]:
        """As text, with the header first: each checkpoint's value and verdict on each file."""
        steps = {row.name: row.step for sweep in self.values() for row in sweep.rows}
        cells = [
            ["checkpoint", *(cell for name, sweep in self.items() for cell in (f"{name}: {sweep.metric}", "verdict"))]
        ]
        for name in sorted(steps, key=steps.__getitem__):
            cells.append([name])
            for sweep in self.values():
                row = next((row for row in sweep.rows if row.name == name), None)
                cells[-1] += [_cell(row, sweep.metric), row.verdict] if row else ["", "failed"]
        return cells

    def to_dict(self) -> dict[str, Any]:
        return {
            "version": 1,
            "sweeps": {name: sweep.to_dict() for name, sweep in self.items()},
            "report": str(self.report),
        }

    def __str__(self) -> str:
        return "\n\n".join([*(f"{name}: {sweep}" for name, sweep in self.items()), "\n".join(_aligned(self.table()))])


def _cell(row: SweepRow, name: str) -> str:
    return metric_named(name, row.examples).show(row.metrics[name]) if name in row.metrics else ""


def _aligned(cells: Sequence[Sequence[str]]) -> list[str]:
    """The first and last columns are words; those between are numbers."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:-1], widths[1:-1]), row[-1]]).rstrip()
        for row in cells
    ]
