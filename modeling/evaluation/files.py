"""Output files. Each appears whole or not at all."""

import csv
import io
import json
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from modeling.errors import ModelingError
from modeling.evaluation.metrics import Record

RECORD_FORMATS = (".jsonl", ".json", ".csv")


def write_text(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_text(text, encoding="utf-8", errors="backslashreplace", newline="")
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ModelingError(f"{path} cannot be written: {error.strerror}.") from error


def check_writable(path: Path, inputs: Sequence[Any] = ()) -> None:
    """Before the work whose result is to go there."""
    if any(isinstance(other, str | os.PathLike) and Path(other).resolve() == path.resolve() for other in inputs):
        raise ModelingError(f"{path} is an input, and would be overwritten. Name another file.")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    if path.is_dir() or not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ModelingError(f"{path} cannot be written. Name another place with --output.")


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. An apostrophe keeps it text."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def write_records(path: Path, records: Sequence[Record]) -> None:
    """In the format of the path's suffix, which is one of RECORD_FORMATS."""
    if path.suffix.lower() == ".csv":
        table = io.StringIO()
        csv.writer(table, quoting=csv.QUOTE_NONNUMERIC).writerows(
            [records[0], *(map(_csv_cell, r.values()) for r in records)]
        )
        write_text(path, "\ufeff" + table.getvalue())  # Without the mark, Excel does not take it for UTF-8.
    elif path.suffix.lower() == ".json":
        write_text(path, json.dumps(records, ensure_ascii=False, indent=1) + "\n")
    else:
        write_text(path, "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))
