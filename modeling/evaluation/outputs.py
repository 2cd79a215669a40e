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
from modeling.evaluation.metrics.metric import Record
from modeling.user_files import user_path

RECORD_FORMATS = (".jsonl", ".json", ".csv")
RECORDS_VERSION = 1


def write_text(path: Path, text: str) -> None:
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.write(text)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ModelingError(f"{path} cannot be written: {error.strerror}.") from error


def check_writable(path: Path, inputs: Sequence[str | Path | None] = ()) -> None:
    """Before the work whose result is to go there."""
    target = Path(os.path.realpath(path))
    if any(other and os.path.realpath(user_path(other)) == str(target) for other in inputs):
        raise ModelingError(f"{path} is an input, and would be overwritten. Name another file.")
    if os.path.exists(path) and not os.path.isfile(path):
        raise ModelingError(f"{path} is not a regular file. Name another place with --output.")
    nearest = next(folder for folder in target.parents if os.path.exists(folder))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise ModelingError(f"{path} cannot be written. Name another place with --output.")


def _csv_cell(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula. An apostrophe keeps it text."""
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return f"'{value}" if isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@")) else value


def write_records(path: Path, records: Sequence[Record]) -> None:
    """In the format of the path's suffix, which is one of RECORD_FORMATS."""
    records = [{"version": RECORDS_VERSION, **record} for record in records]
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
