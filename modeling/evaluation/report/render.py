"""A sweep as one HTML file, with no scripts and nothing to fetch."""

import heapq
import math
from collections.abc import Callable, Sequence
from importlib import resources
from typing import Any, NamedTuple

from modeling.evaluation.data.examples import Example
from modeling.evaluation.data.images import images_of
from modeling.evaluation.metrics.metric import Metric, Record, samples_of
from modeling.evaluation.metrics.significance import ERROR_RATE
from modeling.evaluation.sweep.comparison import Sweep, SweepRow, Sweeps, metric_of
from modeling.evaluation.tasks.task import Task

SHOWN_EXAMPLES = 8
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 860, 330, 76, 836, 26, 282


class _Axis(NamedTuple):
    ticks: list[float]
    start: float
    end: float
    scale: Callable[[float], float] = float

    def to_pixel(self, value: float) -> float:
        low, high = self.scale(self.ticks[0]), self.scale(self.ticks[-1])
        share = (self.scale(value) - low) / (high - low)
        return round(self.start + share * (self.end - self.start), 1)


def _ticks(values: list[float], least_step: float) -> list[float]:
    """Round numbers that enclose `values`."""
    rough = max((max(values) - min(values)) / 5, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(min(values) / step + 1e-9)
    return [index * step for index in range(first, max(math.ceil(max(values) / step - 1e-9), first + 1) + 1)]


def _chart(sweep: Sweep) -> dict[str, Any]:
    metric, base = metric_of(sweep), sweep.rows[0].metrics[sweep.metric]
    # The interval is of the change, so it is drawn from the base's value.
    spans = [[metric.apply_change(base, end) for end in row.interval or () if row.is_bounded] for row in sweep.rows]
    lowest, highest = 0 if metric.is_share or metric.is_loss else -math.inf, 1 if metric.is_share else math.inf
    spans = [[min(max(end, lowest), highest) for end in span] for span in spans]
    values = [row.metrics[sweep.metric] for row in sweep.rows]
    x = _Axis(_ticks([row.step for row in sweep.rows], 1), LEFT, RIGHT)
    drawn = [*values, *(end for span in spans for end in span)]
    if metric.by_ratio and max(drawn) > 20 * min(drawn):
        y = _Axis([10**power for power in _ticks(list(map(math.log10, drawn)), 1)], BOTTOM, TOP, math.log10)
    else:
        y = _Axis(_ticks(drawn, max(1e-3, min(values) * 1e-5)), BOTTOM, TOP)
    points = [
        {
            "row": row,
            "x": x.to_pixel(row.step),
            "y": y.to_pixel(value),
            "span": [*map(y.to_pixel, span)],
            "value": metric.show(value),
        }
        for row, value, span in zip(sweep.rows, values, spans, strict=True)
    ]
    return {
        "points": points,
        "x_ticks": [(x.to_pixel(tick), f"{tick:,.0f}") for tick in x.ticks],
        "y_ticks": [(y.to_pixel(tick), f"{100 * tick:g}%" if metric.is_share else f"{tick:g}") for tick in y.ticks],
        "base": y.to_pixel(base),
    }


def _rank_key(task: Task, record: Record, metric: Metric) -> tuple[float, str]:
    if "scores" not in record and "samples" not in record:
        return task.rank_key(record)
    value, first = metric.value([record]), " first" * ("samples" in record)
    words = f"{metric.numerator} {metric.show(value)}\nwrote{first} “{samples_of(record)[0]['output'].strip()}”"
    return -value if metric.is_loss else value, words


def _changed_most(base: SweepRow, other: SweepRow, metric: Metric, task: Task) -> dict[str, list[dict[str, Any]]]:
    def change(example: Example, before: Record, after: Record) -> dict[str, Any]:
        (old, old_words), (new, new_words) = _rank_key(task, before, metric), _rank_key(task, after, metric)
        words = {"before": old_words, "after": new_words}
        return {"gain": new - old, "example": after, "pictures": images_of(example), **words}

    def largest(sign: int) -> list[dict[str, Any]]:
        changes = (
            entry for entry in map(change, task.examples, base.examples, other.examples) if sign * entry["gain"] > 0
        )
        return heapq.nlargest(SHOWN_EXAMPLES, changes, key=lambda entry: sign * entry["gain"])

    return {"Improved most": largest(1), "Worsened most": largest(-1)}


def _section(sweep: Sweep, task: Task) -> tuple[Any, ...]:
    compared, metric = sweep.rows[-1] if sweep.best is sweep.rows[0] else sweep.best, metric_of(sweep)
    direction = "lower" if metric.is_loss else "higher"
    return sweep, _chart(sweep), direction, compared, _changed_most(sweep.rows[0], compared, metric, task)


def render(result: Sweep | Sweeps, tasks: Sequence[Task], key: str) -> str:
    """`key` tells this comparison from others whose reports share the folder."""
    import jinja2

    source = resources.files(__package__).joinpath("report.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    sweeps, overview = ([result], None) if isinstance(result, Sweep) else (list(result.values()), result.table())
    return template.render(
        key=key,
        run=sweeps[0].run,
        overview=overview,
        sections=list(map(_section, sweeps, tasks)),
        frame={"width": WIDTH, "height": HEIGHT, "left": LEFT, "right": RIGHT, "bottom": BOTTOM},
        error_rate=f"{ERROR_RATE:.0%}",
    )
