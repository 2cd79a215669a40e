"""A sweep as one HTML file, with no scripts and nothing to fetch."""

import math
from collections.abc import Callable, Sequence
from importlib import resources
from itertools import starmap, zip_longest
from typing import Any, NamedTuple

from modeling.evaluation.comparison import Sweep, SweepRow, Sweeps, measure
from modeling.evaluation.example_images import pictures
from modeling.evaluation.metrics import CONFIDENCE, RESAMPLES, Metric, Record, samples_of
from modeling.evaluation.task import Task

SHOWN_EXAMPLES = 8
WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 860, 330, 76, 836, 26, 282


class _Axis(NamedTuple):
    ticks: list[float]
    start: float
    end: float
    scale: Callable[[float], float] = float

    def place(self, value: float) -> float:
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
    metric, base = measure(sweep), sweep.rows[0].metrics[sweep.metric]
    # The interval is of the change, so it is drawn from the base's value.
    spans = [[metric.changed(base, end) for end in row.interval or ()] for row in sweep.rows]
    least, most = 0 if metric.is_share or metric.is_loss else -math.inf, 1 if metric.is_share else math.inf
    spans = [[min(max(end, least), most) for end in span] for span in spans]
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
            "x": x.place(row.step),
            "y": y.place(value),
            "span": [*map(y.place, span)],
            "value": metric.show(value),
        }
        for row, value, span in zip(sweep.rows, values, spans, strict=True)
    ]
    return {
        "points": points,
        "x_ticks": [(x.place(tick), f"{tick:,.0f}") for tick in x.ticks],
        "y_ticks": [(y.place(tick), f"{100 * tick:g}%" if metric.is_share else f"{tick:g}") for tick in y.ticks],
        "base": y.place(base),
    }


def _merit(record: Record, metric: Metric) -> tuple[float, str]:
    """How well one example went, as a number that rises with it and in words."""
    if "scores" in record or "samples" in record:
        value, first = metric.value([record]), " first" * ("samples" in record)
        words = f"{metric.top} {metric.show(value)}\nwrote{first} “{samples_of(record)[0]['output'].strip()}”"
        return -value if metric.is_loss else value, words
    if "answer_probability" in record:
        probability = record["answer_probability"]
        return probability, f"chose “{record['prediction']}”\nP(answer) = {probability:.0%}"
    if "margin" in record:
        return record["margin"], f"margin {record['margin']:+.2f}"
    if "exact" in record:
        return record["exact"] + record["loose"], f"wrote “{record['output'].strip()}”"
    bits = -record["logprob"] / math.log(2) / record["bytes"]
    return -bits, f"{bits:.2f} bits per byte"


def _changed_most(
    base: SweepRow, other: SweepRow, metric: Metric, task: Task | None
) -> dict[str, list[dict[str, Any]]]:
    changes: list[dict[str, Any]] = []
    for index, (before, after) in enumerate(zip(base.examples, other.examples, strict=True)):
        (old, old_words), (new, new_words) = _merit(before, metric), _merit(after, metric)
        shown = pictures(task.examples[index]) if task else []
        changes.append(
            {"gain": new - old, "example": after, "pictures": shown, "before": old_words, "after": new_words}
        )
    changes.sort(key=lambda change: -abs(change["gain"]))
    return {
        "Improved most": [change for change in changes if change["gain"] > 0][:SHOWN_EXAMPLES],
        "Worsened most": [change for change in changes if change["gain"] < 0][:SHOWN_EXAMPLES],
    }


def _section(sweep: Sweep, task: Task | None) -> tuple[Any, ...]:
    compared, metric = sweep.rows[-1] if sweep.best is sweep.rows[0] else sweep.best, measure(sweep)
    direction = "lower" if metric.is_loss else "higher"
    return sweep, _chart(sweep), direction, compared, _changed_most(sweep.rows[0], compared, metric, task)


def render(result: Sweep | Sweeps, tasks: Sequence[Task] = ()) -> str:
    """The `tasks` have the images to show."""
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string(
        resources.files("modeling.evaluation").joinpath("report.html").read_text("utf-8")
    )
    sweeps, overview = ([result], None) if isinstance(result, Sweep) else (list(result.values()), result.table())
    return template.render(
        run=sweeps[0].run,
        overview=overview,
        sections=list(starmap(_section, zip_longest(sweeps, tasks))),
        frame={"width": WIDTH, "height": HEIGHT, "left": LEFT, "right": RIGHT, "bottom": BOTTOM},
        confidence=f"{CONFIDENCE:.0%}",
        resamples=f"{RESAMPLES:,}",
    )
