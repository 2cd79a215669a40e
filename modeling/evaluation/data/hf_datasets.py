"""Parquet and Arrow files, saved data sets and those on the hub, through the `datasets` library."""

import importlib.util
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from modeling.errors import ModelingError, unknown
from modeling.user_files import user_path

ARROW_FILES = (".parquet", ".arrow")
HELD_OUT = ("test", "validation", "eval", "dev")
_SAVED = ("state.json", "dataset_dict.json")
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|md|xlsx?|gz|bz2|xz|zst|lz4|zip)$", re.IGNORECASE)
_BATCH = 512


class Selection(NamedTuple):
    """Which part of a file or data set is read."""

    split: str | None = None
    subset: str | None = None
    preferred_splits: Sequence[str] = HELD_OUT
    rows: int | None = None
    """About how many rows will be asked for, if not all."""
    hub: Mapping[str, Any] = {}
    """The token, cache_dir and local_files_only of the model."""
    keeps_bad_lines: bool = False
    """Whether a line that is not text spoils only its row."""


def is_dataset(name: str | os.PathLike[str], path: Path) -> bool:
    if path.is_dir():
        patterns = (*_SAVED, "*.parquet", "*/*.parquet", "*.jsonl", "*.csv", "*/metadata.jsonl", "*/metadata.csv")
        return any(next(path.glob(pattern), None) for pattern in patterns)
    return path.suffix.lower() in ARROW_FILES or _is_hub_id(name, path)


def _is_hub_id(name: str | os.PathLike[str], path: Path) -> bool:
    shaped = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not _FILE_ENDING.search(name)
    return bool(shaped) and not path.parent.exists()


def has_stored_images(data: Any) -> bool:
    """Whether `data` is a `Dataset` with images, whose rows no format or transform changes as they are read."""
    if not hasattr(data, "to_list") or "Image(" not in repr(getattr(data, "features", "")):
        return False
    formatting = getattr(data, "format", {})
    return formatting.get("type") is None and formatting.get("columns") == data.column_names


def read_dataset(path: Path, files: Sequence[Path], selection: Selection, notes: list[str]) -> Iterator[dict[str, Any]]:
    """The rows of the Parquet `files` of a folder, or if there are none, of the data set `path`."""
    with _reading(path):
        for part in chain.from_iterable(map(_parquet_batches, files)) if files else _load(path, selection, notes):
            for row in stored_rows(part):
                yield {name: _without_nulls(cell, part.features.get(name)) for name, cell in row.items()}


def stored_rows(dataset: Any) -> Iterator[dict[str, Any]]:
    """The rows of a `Dataset`, with images as they are stored. Iterating over it would decode every one."""
    for start in range(0, len(dataset), _BATCH):
        yield from dataset.select(range(start, min(start + _BATCH, len(dataset)))).to_list()


def files_of(path: Path, selection: Selection, notes: list[str]) -> list[Path]:
    """The CSV, JSON or Parquet files of a folder's split. `datasets` would copy them all, and read "007" as 7."""
    if not path.is_dir() or any((path / name).exists() for name in _SAVED):
        return []
    with _reading(path):
        import datasets

        builder = datasets.load_dataset_builder(path.as_posix(), selection.subset)
        if builder.name not in ("csv", "json", "parquet"):
            return []
        splits = {str(name): files for name, files in builder.config.data_files.items()}
        return list(map(Path, splits[_split(path, list(splits), selection, notes)]))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    if importlib.util.find_spec("datasets") is None:
        raise ModelingError(f"Reading {path} needs the package datasets: install the extra `datasets`.")
    try:
        yield
    except ModelingError:
        raise
    except Exception as error:  # from Arrow, the hub or the file system
        what = "cannot be read" if path.exists() else "is neither a file nor a data set that the hub gives"
        raise ModelingError(f"{path} {what}: {' '.join(str(error).split())}") from error


def _load(path: Path, selection: Selection, notes: list[str]) -> Iterable[Any]:
    """One or more `Dataset`s with the rows of the selected split."""
    import datasets

    is_file, saved = path.suffix.lower() in ARROW_FILES and not path.is_dir(), any((path / f).exists() for f in _SAVED)
    if (is_file or saved) and selection.subset is not None:
        raise ModelingError(f"subset={selection.subset!r} cannot apply: {path} has no subsets.")
    loaded = None if is_file else datasets.load_from_disk(str(path)) if saved else _from_hub(path, selection)
    if isinstance(loaded, Mapping):
        return [loaded[_split(path, list(loaded), selection, notes)]]
    if selection.split is not None:
        raise ModelingError(f"split={selection.split!r} cannot apply: {path} has no splits.")
    if loaded is None and path.suffix.lower() == ".parquet":
        return _parquet_batches(path)
    return [datasets.Dataset.from_file(str(path)) if loaded is None else loaded]


def _from_hub(path: Path, selection: Selection) -> Any:
    import datasets

    hub = selection.hub
    options = {"token": hub.get("token"), "cache_dir": hub.get("cache_dir") and os.fspath(user_path(hub["cache_dir"]))}
    offline = datasets.config.HF_HUB_OFFLINE
    try:  # `load_dataset` has no argument that keeps it from asking the hub.
        datasets.config.HF_HUB_OFFLINE = offline or bool(hub.get("local_files_only"))
        given = {name: value for name, value in options.items() if value is not None}
        return datasets.load_dataset(path.as_posix(), selection.subset, **given)
    finally:
        datasets.config.HF_HUB_OFFLINE = offline


def _parquet_batches(path: Path) -> Iterator[Any]:
    import datasets
    import pyarrow.parquet

    with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20) as file:
        for batch in file.iter_batches(_BATCH):
            yield datasets.Dataset(pyarrow.Table.from_batches([batch], file.schema_arrow), fingerprint="batch")


def _split(path: Path, names: list[str], selection: Selection, notes: list[str]) -> str:
    split, preferred = selection.split, selection.preferred_splits
    if split is not None and split not in names:
        raise unknown(f"split of {path}:", split, names)
    if split is not None or len(names) == 1:
        return split or names[0]
    if (chosen := next((name for name in preferred if name in names), None)) is None:
        raise ModelingError(f"{path} has the splits {', '.join(names)}. Name one with split= (--split).")
    notes.append(f"Of the splits {', '.join(names)} of {path}, {chosen} was read.")
    return chosen


def _without_nulls(value: Any, feature: Any) -> Any:
    """Arrow gives every object of a column the keys of all the others, as nulls, which a template would print.

    A value that is stored as JSON has only its own.
    """
    if isinstance(value, dict) and isinstance(feature, Mapping):
        kept = (key for key, field in value.items() if field is not None or key == "content")
        return {key: _without_nulls(value[key], feature.get(key)) for key in kept}
    if isinstance(value, list):
        inner = feature[0] if isinstance(feature, list) else getattr(feature, "feature", None)
        return [_without_nulls(item, inner) for item in value]
    return value
