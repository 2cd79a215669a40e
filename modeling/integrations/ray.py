"""A stage for a pipeline of Ray Data."""

import json
import os
import uuid
from collections.abc import Mapping
from typing import Any, Unpack

import numpy as np

from modeling.api.load import from_pretrained
from modeling.batch_jobs.inputs import Inputs
from modeling.batch_jobs.job import checked_settings
from modeling.batch_jobs.output import line_start, rename_reserved
from modeling.batch_jobs.worker import Results, Worker, result_names
from modeling.errors import ModelingError
from modeling.evaluation.store import digest
from modeling.options.batch import BatchAndLoadKeywords, BatchKeywords, BatchOptions

_OF_A_FILE = ("split", "subset", "limit", "replicas", "task")
_AS_JSON = ("output_tool_calls", "top_logprobs")
"""Their keys differ from row to row, and a column of Arrow has one type."""


class Generate:
    """For `map_batches`: adds the columns that `batch` writes, with None where a row lacks one.

    It takes the options of `batch` and of `from_pretrained`. With a `seed`, a row's draws follow from its content,
    however Ray cuts the data, so equal rows get equal samples. Without one, every row draws afresh.
    """

    def __init__(self, model: str | os.PathLike[str], **options: Unpack[BatchAndLoadKeywords]) -> None:
        given: dict[str, Any] = dict(options)
        for name in given.keys() & _OF_A_FILE:
            raise ModelingError(f"{name} is an option of batch, and does not apply to Generate.")
        self._options = BatchOptions(**{name: given.pop(name) for name in given.keys() & BatchKeywords.__annotations__})
        checked_settings(self._options)
        self._names = sorted(result_names(self._options))
        self._worker = Worker(from_pretrained(model, **given), self._options)

    def __call__(self, batch: Any) -> dict[str, Any]:
        """`batch` is a dict of columns, a pandas DataFrame or an Arrow table."""
        names = batch.column_names if hasattr(batch, "column_names") else list(batch)
        columns = {name: batch[name].to_numpy() if hasattr(batch[name], "to_numpy") else batch[name] for name in names}
        rows = [dict(zip(names, map(_plain, cells), strict=True)) for cells in zip(*columns.values(), strict=True)]
        is_seeded = "seed" in self._options.given()
        numbers = [int(digest(line_start(row, ())), 16) if is_seeded else uuid.uuid4().int for row in rows]
        results = self._results(dict(zip(numbers, rows, strict=True))) if rows else {}
        added = {name: [results[number].get(name) for number in numbers] for name in self._names}
        return rename_reserved(columns, self._names) | {
            name: self._column(name, cells) for name, cells in added.items()
        }

    def _results(self, rows: Mapping[int, Mapping[str, Any]]) -> Results:
        inputs, results, piece = Inputs(list(rows.values()), self._options, {}), Results(), []
        placed = ((window, row) for window in inputs.windows() for row in window.rows)
        for number, (window, row) in zip(rows, placed, strict=True):
            try:
                piece.append((number, inputs.example(window, row)))
            except ModelingError as error:
                results[number] = {"error": str(error)}
        for finished in self._worker.run(iter([piece])):
            results |= finished
        return results

    def _column(self, name: str, cells: list[Any]) -> Any:
        """With its type stated, since a batch may have nothing but None in it."""
        import pyarrow

        if name in _AS_JSON:
            return pyarrow.array([cell and json.dumps(cell) for cell in cells], pyarrow.string())
        lists = {"logprobs": pyarrow.list_(pyarrow.float64()), "token_ids": pyarrow.list_(pyarrow.int64())}
        kind = lists.get(name, pyarrow.string())
        return pyarrow.array(cells, pyarrow.list_(kind) if self._options.n > 1 and name != "error" else kind)


def _plain(cell: Any) -> Any:
    """Arrow's lists arrive as arrays, and each of its objects has the keys of all the others, as None."""
    if isinstance(cell, Mapping):
        return {key: _plain(value) for key, value in cell.items() if value is not None or key == "content"}
    if isinstance(cell, list) or (isinstance(cell, np.ndarray) and cell.dtype == object):
        return list(map(_plain, cell))
    if isinstance(cell, np.ndarray) and cell.dtype == np.uint8 and cell.ndim == 3:  # As `read_images` gives one.
        from PIL import Image

        return Image.fromarray(cell)
    return cell.tolist() if isinstance(cell, np.ndarray | np.generic) else cell
