"""Output files. Each appears whole or not at all."""

import csv
import io
import json
import os
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count
from pathlib import Path
from typing import Any

from modeling.errors import ModelingError
from modeling.evaluation.metrics.metric import Record
from modeling.user_files import user_path

RECORDS_VERSION = 1
_LIST_END = "\n]\n"


def write_text(
    path: Path, text: str | Iterable[str], before_replacing: Callable[[Path, Path], None] | None = None
) -> None:
    """`before_replacing` is shown the file that is there, if there is one, and the new one."""
    target = Path(os.path.realpath(path))
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            with partial.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
                file.writelines([text] if isinstance(text, str) else text)
                file.flush()
                os.fsync(file.fileno())
            if before_replacing and target.exists():
                before_replacing(target, partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ModelingError(f"{path} cannot be written: {error.strerror}.") from error


def check_writable(path: Path, inputs: Sequence[str | os.PathLike[str]] = ()) -> None:
    """Before the work whose result is to go there."""
    target = Path(os.path.realpath(path))
    if any(os.path.realpath(user_path(other)) == str(target) for other in inputs):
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


def _csv_lines(records: Sequence[Record]) -> Iterator[str]:
    names = list(dict.fromkeys(name for record in records for name in ("version", *record)))
    rows = ([RECORDS_VERSION, *(_csv_cell(record.get(name, "")) for name in names[1:])] for record in records)
    yield "\ufeff"  # Without the mark, Excel does not take the file for UTF-8.
    for row in chain([list[Any](names)], rows):
        csv.writer(line := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(row)
        yield line.getvalue()


def _json_lines(records: Sequence[Record]) -> Iterator[str]:
    return (json.dumps({"version": RECORDS_VERSION, **record}, ensure_ascii=False) + "\n" for record in records)


def _json_list(records: Sequence[Record]) -> Iterator[str]:
    yield from (("," if number else "[") + "\n" + line[:-1] for number, line in enumerate(_json_lines(records)))
    yield _LIST_END


_WRITERS = {".jsonl": _json_lines, ".json": _json_list, ".csv": _csv_lines}
RECORD_FORMATS = tuple(_WRITERS)


class RecordsFile:
    """The `output` of one evaluation. Making it checks that it can be written, and that it is none of the `inputs`."""

    def __init__(self, path: str | os.PathLike[str], inputs: Sequence[object] = ()) -> None:
        if not isinstance(path, str | os.PathLike) or Path(path).suffix.lower() not in RECORD_FORMATS:
            raise ModelingError(f"The output {path} must end in one of {', '.join(RECORD_FORMATS)}.")
        self.path = user_path(path)
        self.store_path = self.path.with_name(f"{self.path.name}.sqlite")
        check_writable(self.path, [name for name in inputs if isinstance(name, str | os.PathLike)])

    def write(self, records: Sequence[Record]) -> list[str]:
        """Results in the file that the new ones do not include are moved aside. Returns a note if so."""
        notes = []

        def keep_other_results(old: Path, new: Path) -> None:
            if not _starts_with(new, old, len(_LIST_END) * (self.path.suffix.lower() == ".json")):
                names = (old.with_stem(f"{old.stem}.{number}") for number in count(1))
                old.rename(aside := next(name for name in names if not name.exists()))
                notes.append(f"{self.path} held other results, which are now in {aside.name}.")

        write_text(self.path, _WRITERS[self.path.suffix.lower()](records), keep_other_results)
        return notes


def _starts_with(path: Path, start: Path, ending: int) -> bool:
    """Whether a file starts with the bytes of the file `start`, apart from its last `ending` ones."""
    left = start.stat().st_size - ending
    with path.open("rb") as whole, start.open("rb") as part:
        sizes = (min(left - offset, 1 << 20) for offset in range(0, left, 1 << 20))
        return all(whole.read(size) == part.read(size) for size in sizes)
