"""The examples of a report, as the data that its script shows.

Each row of the sweep is a compressed block of its own, so that a browser unpacks only the two that a reader picks.
"""

import base64
import json
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from modeling.evaluation.data.examples import Example
from modeling.evaluation.data.images import images_of
from modeling.evaluation.metrics.metric import Metric, Record, samples_of
from modeling.evaluation.sweep.comparison import Sweep, SweepRow, metric_of
from modeling.evaluation.tables import group_name
from modeling.evaluation.tasks.task import Task

MAX_EXAMPLES, MAX_THUMBNAILS = 50_000, 100
"""Of more, those are taken that changed most."""
MAX_CHARACTERS, MAX_SAMPLES = 30_000, 4
_ENDINGS = {"length": "cut off", "loop": "ended in a loop", "error": "failed"}


class Explorer(NamedTuple):
    compared: int
    """The row that is shown beside the first when the page opens."""
    shown: int
    blocks: Iterator[tuple[str, str]]


def explorer(sweep: Sweep, task: Task) -> Explorer:
    metric, first = metric_of(sweep), sweep.rows[0]
    compared = sweep.rows[-1] if sweep.best is first else sweep.best
    shown_first = next(index for index, row in enumerate(sweep.rows) if row is compared)
    ranks = np.zeros(len(task.examples), np.int64)
    if len(ranks) > (MAX_THUMBNAILS if task.has_images else MAX_EXAMPLES):
        before, after = (
            np.array([_outcome(r, metric, task)[:2] for r in row.examples], float) for row in (first, compared)
        )
        ranks = np.argsort(np.lexsort(-np.nan_to_num(np.abs(after - before)).T[::-1]))
    is_shown = ranks < MAX_EXAMPLES

    def outcomes(row: SweepRow) -> Iterator[list[Any]]:
        return (_outcome(record, metric, task) for record in compress(row.examples, is_shown))

    def blocks() -> Iterator[tuple[str, str]]:
        examples = compress(zip(task.examples, first.examples, ranks < MAX_THUMBNAILS, strict=True), is_shown)
        yield "examples", _packed(_example(*entry) for entry in examples)
        for index in dict.fromkeys([0, shown_first, *range(len(sweep.rows))]):
            yield str(index), _packed(outcomes(sweep.rows[index]))

    return Explorer(shown_first, int(is_shown.sum()), blocks())


def _packed(items: Iterable[Any]) -> str:
    """A JSON list, deflated and in base64."""
    deflate, parts = zlib.compressobj(3), []
    for index, item in enumerate(items):
        parts.append(deflate.compress((("," if index else "[") + json.dumps(item, separators=(",", ":"))).encode()))
    return base64.b64encode(b"".join([*parts, deflate.compress(b"]"), deflate.flush()])).decode()


def _clipped(text: str) -> str:
    if (excess := len(text) - MAX_CHARACTERS) <= 0:
        return text
    return f"{text[: MAX_CHARACTERS // 2]}\n[… {excess:,} characters left out …]\n{text[-MAX_CHARACTERS // 2 :]}"


def _filled(**fields: Any) -> dict[str, Any]:
    return {name: _clipped(value) if isinstance(value, str) else value for name, value in fields.items() if value}


def _example(example: Example, record: Record, has_thumbnails: bool) -> dict[str, Any]:
    columns = (f"{name}: {value!s:.80}" for name, value in record.get("row", {}).items() if value is not None)
    return _filled(
        place=" · ".join([record["place"], *columns]),
        prompt=record.get("text") or record["prompt"],
        answer=record.get("answer") or record.get("chosen"),
        rejected=record.get("rejected"),
        choices=" | ".join(record.get("choices", ())),
        group="group" in record and group_name(record["group"]),
        images=[(picture.name, picture.thumbnail() if has_thumbnails else None) for picture in images_of(example)],
    )


def _outcome(record: Record, metric: Metric, task: Task) -> list[Any]:
    """Two numbers that rise as an example goes better, the metric's and a finer one; and what is shown."""
    (numerator, denominator), (rank, words) = metric.terms_of(record), task.rank_key(record)
    value = metric.of_ratio(numerator / denominator) if denominator else None
    if value is None:
        merit, label = None, "not scored"
    else:
        merit = (float(np.log(value)) if metric.by_ratio else value) * (-1 if metric.is_loss else 1)
        is_right_or_wrong = metric.is_share and value in (0, 1) and metric.numerator != "win_rate"
        label = ("wrong", "right")[int(value)] if is_right_or_wrong else metric.show(value)
    return [merit, rank, label, words, _samples(samples_of(record))]


def _samples(samples: Sequence[Record]) -> list[dict[str, Any]]:
    return [
        _filled(
            content=sample.get("content", sample["output"]).strip(),
            reasoning=sample.get("reasoning"),
            calls="\n".join(json.dumps(call, ensure_ascii=False) for call in sample.get("tool_calls", ())),
            tokens=sample.get("output_tokens"),
            ending=_ENDINGS.get(sample.get("finish_reason", "")),
            reason="\n\n".join(filter(None, map(sample.get, ("judge_reason", "judge_error", "reason")))),
        )
        for sample in samples[:MAX_SAMPLES]
        if "output" in sample
    ]
