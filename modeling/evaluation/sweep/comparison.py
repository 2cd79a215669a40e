"""The result of a sweep: each checkpoint beside the base."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from modeling.evaluation.evaluate import Evaluation
from modeling.evaluation.metrics.metric import CONFIDENCE, Metric, Record, metric_named, paired_interval


@dataclass(frozen=True)
class SweepRow:
    """`change` and `interval` are of the sweep's metric: this value minus the base's, or for perplexity, over it."""

    name: str
    step: int
    metrics: dict[str, float]
    change: float | None
    interval: tuple[float, float] | None
    verdict: str
    """"better" or "worse" where the interval leaves out "no change", else "unclear". Empty for the base."""
    examples: list[Record] = field(repr=False)


def compare(name: str, step: int, evaluation: Evaluation, base: Evaluation, metric_name: str) -> SweepRow:
    if evaluation is base:
        return SweepRow(name, step, evaluation.metrics, None, None, "", evaluation.examples)
    metric, verdict = metric_named(metric_name, base.examples), "unclear"
    interval = paired_interval(metric, base.examples, evaluation.examples)
    if interval and not interval[0] <= (no_change := metric.change(1, 1)) <= interval[1]:
        verdict = "better" if (interval[0] > no_change) != metric.is_loss else "worse"
    change = metric.change(base.metrics[metric_name], evaluation.metrics[metric_name])
    return SweepRow(name, step, evaluation.metrics, change, interval, verdict, evaluation.examples)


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

    @property
    def best(self) -> SweepRow:
        """The earliest among equals, so a checkpoint that only matches the base does not count as better."""
        return (min if measure(self).is_loss else max)(self.rows, key=lambda row: row.metrics[self.metric])

    def headline(self) -> str:
        best, base, show = self.best, self.rows[0], measure(self).show
        reference = f"the {base.name}" if base.name in ("base", "baseline") else base.name
        if best is base:
            return f"No checkpoint beats {reference}, whose {self.metric} is {show(base.metrics[self.metric])}."
        values = f"{self.metric} {show(best.metrics[self.metric])} against {show(base.metrics[self.metric])}"
        doubt = "" if best.verdict == "better" else " The difference could be chance."
        return f"{best.name} is best: {values} for {reference}.{doubt}"

    def table(self) -> list[list[str]]:
        """As text, with the header first."""
        show, best = measure(self).show_change, self.best
        names = sorted(self.rows[0].metrics, key=lambda name: name != self.metric)
        cells = [["checkpoint", "step", *names, "change", f"{CONFIDENCE:.0%} interval", "verdict"]]
        for row in self.rows:
            cells.append(
                [
                    *(row.name, str(row.step), *(_cell(row, name) for name in names)),
                    "" if row.change is None else show(row.change),
                    " to ".join(show(end) for end in row.interval or ()),
                    ", ".join(filter(None, [row.verdict, "best" * (row is best)])),
                ]
            )
        return cells

    def to_dict(self) -> dict[str, Any]:
        """Without the examples."""
        rows = [{name: value for name, value in vars(row).items() if name != "examples"} for row in self.rows]
        return {"version": 1, **vars(self), "rows": rows, "best": self.best.name, "report": str(self.report)}

    def __str__(self) -> str:
        failures = [f"{name} failed: {reason}" for name, reason in self.failures.items()]
        return "\n".join([self.task, "", *_aligned(self.table()), "", self.headline(), *failures])


def measure(sweep: Sweep) -> Metric:
    """The metric that it compares."""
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
