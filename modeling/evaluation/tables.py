"""Tables of metrics and options, as text."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from modeling.evaluation.metrics.metric import Record, metric_named


def metric_cell(name: str, metrics: Mapping[str, float], records: Sequence[Record]) -> str:
    return metric_named(name, records).show(metrics[name]) if name in metrics else ""


def group_name(group: Any) -> str:
    return "(none)" if group is None else " ".join(str(group).split())


def option_text(option: Any) -> str:
    """An option's value, with a function by its name."""
    if isinstance(option, Mapping | list | tuple):
        return json.dumps(
            dict(option) if isinstance(option, Mapping) else option, default=option_text, ensure_ascii=False
        )
    return getattr(option, "__name__", None) or str(option)


def aligned(cells: Sequence[Sequence[str]], words_last: bool = True) -> list[str]:
    """The first column is words, as with `words_last` is the last. The others are numbers."""
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    widths[-1] *= not words_last
    return ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]).rstrip() for row in cells]
