"""The report's charts, as the coordinates that its template draws in SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from modeling.evaluation.metrics.metric import samples_of
from modeling.evaluation.sweep.comparison import Sweep, metric_of

FRAME = {"width": 440, "height": 270, "left": 58, "right": 420, "top": 22, "bottom": 222}
_LINE_POINTS = 300
"""A longer log is averaged down to so many points."""


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""
    span: Sequence[float] = ()
    is_best: bool = False


class Series(NamedTuple):
    style: str
    """Its CSS class."""
    points: Sequence[Point]
    legend: str = ""
    has_line: bool = True


class Chart(NamedTuple):
    """The points and the ticks are in pixels."""

    title: str
    remark: str
    series: Sequence[Series]
    x_ticks: Sequence[tuple[float, str]]
    y_ticks: Sequence[tuple[float, str]]
    x_title: str
    level: float | None
    """Where the dashed line of the first row is."""


class _Axis(NamedTuple):
    ticks: Sequence[float]
    start: float
    end: float
    scale: Callable[[float], float] = float

    def to_pixel(self, value: float) -> float:
        low, high = self.scale(self.ticks[0]), self.scale(self.ticks[-1])
        share = (self.scale(value) - low) / (high - low)
        return round(self.start + share * (self.end - self.start), 1)


def _ticks(values: Sequence[float], least_step: float) -> list[float]:
    """Round numbers that enclose `values`."""
    rough = max((max(values) - min(values)) / 5, least_step)
    unit = 10.0 ** math.floor(math.log10(rough))
    step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
    first = math.floor(min(values) / step + 1e-9)
    return [index * step for index in range(first, max(math.ceil(max(values) / step - 1e-9), first + 1) + 1)]


def _x_axis(sweep: Sweep) -> tuple[_Axis, list[tuple[float, str]], str]:
    """All charts of a sweep share it, so that they can be read against each other."""
    steps = [row.step for row in sweep.rows]
    if sweep.row_kind == "checkpoint":
        axis = _Axis(_ticks([0, *steps], 1), FRAME["left"], FRAME["right"])
        return axis, [(axis.to_pixel(tick), f"{tick:,.0f}") for tick in axis.ticks], "training step"
    axis, room = _Axis([-0.5, steps[-1] + 0.5], FRAME["left"], FRAME["right"]), max(44 // (steps[-1] + 1), 3)
    names = (row.name if len(row.name) <= room else f"…{row.name[1 - room :]}" for row in sweep.rows)
    return axis, list(zip(map(axis.to_pixel, steps), names, strict=True)), ""


def _chart(
    sweep: Sweep, title: str, remark: str, series: Sequence[Series], level: float | None = None, scale: str = "plain"
) -> Chart:
    """`series` and `level` are in the data's units. The `scale` "ratio" turns logarithmic where the range is wide."""
    x, x_ticks, x_title = _x_axis(sweep)
    drawn = [value for each in series for point in each.points for value in (point.y, *point.span)]
    if scale == "ratio" and max(drawn) > 20 * min(drawn) > 0:
        powers = _ticks(list(map(math.log10, drawn)), 1)
        y = _Axis([10**power for power in powers], FRAME["bottom"], FRAME["top"], math.log10)
    else:
        least_step = 1 if scale == "count" else max(1e-3, abs(min(drawn)) * 1e-5)
        y = _Axis(_ticks(drawn, least_step), FRAME["bottom"], FRAME["top"])

    def placed(point: Point) -> Point:
        return point._replace(x=x.to_pixel(point.x), y=y.to_pixel(point.y), span=list(map(y.to_pixel, point.span)))

    series = [each._replace(points=list(map(placed, each.points))) for each in series]
    y_ticks = [(y.to_pixel(tick), f"{100 * tick:g}%" if scale == "share" else f"{tick:g}") for tick in y.ticks]
    return Chart(title, remark, series, x_ticks, y_ticks, x_title, None if level is None else y.to_pixel(level))


def _metric_chart(sweep: Sweep) -> Chart | None:
    """The interval is of the change, so it is drawn from the first row's value."""
    metric, first, points = metric_of(sweep), sweep.rows[0].metrics[sweep.metric], []
    lowest, highest = 0 if metric.is_share or metric.is_loss else -math.inf, 1 if metric.is_share else math.inf
    for row in sweep.rows:
        ends = (metric.apply_change(first, end) for end in row.interval or () if row.is_bounded)
        span, value = [min(max(end, lowest), highest) for end in ends], row.metrics[sweep.metric]
        points.append(Point(row.step, value, f"{row.name}: {metric.show(value)}", span, row is sweep.best))
    if not all(math.isfinite(value) for point in points for value in (point.y, *point.span)):
        return None
    has_steps = sweep.row_kind == "checkpoint"
    title, remark = sweep.metric + " over steps" * has_steps, f"{'lower' if metric.is_loss else 'higher'} is better"
    scale = "share" if metric.is_share else "ratio" if metric.by_ratio else "plain"
    return _chart(sweep, title, remark, [Series("metric", points, has_line=has_steps)], first, scale)


def _loss_chart(sweep: Sweep, losses: Mapping[str, Sequence[tuple[float, float]]]) -> Chart | None:
    series = []
    for name, logged in losses.items():
        if shown := [entry for entry in logged if entry[0] <= max(row.step for row in sweep.rows)]:
            means = (part.mean(0).tolist() for part in np.array_split(np.array(shown), min(len(shown), _LINE_POINTS)))
            has_dots = len(shown) <= 30
            points = [Point(step, loss, f"{name} at step {step:g}: {loss:.4g}" * has_dots) for step, loss in means]
            series.append(Series(name, points, name))
    return _chart(sweep, "Training loss", "as the trainer logged it", series, scale="ratio") if series else None


def _length_chart(sweep: Sweep) -> Chart | None:
    points = []
    for row in sweep.rows:
        lengths = [s["output_tokens"] for record in row.examples for s in samples_of(record) if "output_tokens" in s]
        if lengths:
            short, median, long = np.percentile(lengths, [10, 50, 90]).tolist()
            label = f"{row.name}: median {median:g}, mean {np.mean(lengths):.1f}, longest {max(lengths)}"
            points.append(Point(row.step, median, label, (short, long)))
    series, remark = [Series("length", points, has_line=sweep.row_kind == "checkpoint")], "median, and the middle 80%"
    return _chart(sweep, "Output tokens", remark, series, scale="count") if points else None


def _performance_chart(sweep: Sweep, key: str, title: str, unit: str, size: int) -> Chart | None:
    values = [(row, row.performance[key] / size) for row in sweep.rows if key in row.performance]
    points = [Point(row.step, value, f"{row.name}: {value:,.1f} {unit}", (0, value)) for row, value in values]
    return _chart(sweep, title, unit, [Series("length", points, has_line=False)]) if points else None


def charts(sweep: Sweep, losses: Mapping[str, Any]) -> list[Chart]:
    weights = _performance_chart(sweep, "weight_bytes", "Weights", "MiB", 2**20)
    speed = _performance_chart(sweep, "decode_tokens_per_second", "Decoding", "tokens a second", 1)
    return list(filter(None, [_metric_chart(sweep), _loss_chart(sweep, losses), _length_chart(sweep), weights, speed]))
