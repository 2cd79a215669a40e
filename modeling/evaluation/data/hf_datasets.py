"""Parquet and Arrow files, saved data sets and those on the hub, through the `datasets` library."""

import importlib.util
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from modeling.errors import ModelingError, unknown

ARROW_FILES = (".parquet", ".arrow")
HELD_OUT = ("test", "validation", "eval", "dev")
_SAVED = ("state.json", "dataset_dict.json")
_FILE_ENDING = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|md|xlsx?|gz|bz2|xz|zst|lz4|zip)$", re.IGNORECASE)


def is_dataset(name: str | os.PathLike[str], path: Path) -> bool:
    if path.is_dir():
        patterns = (*_SAVED, "*.parquet", "*/*.parquet", "*.jsonl", "*.csv", "*/metadata.jsonl", "*/metadata.csv")
        return any(next(path.glob(pattern), None) for pattern in patterns)
    return path.suffix.lower() in ARROW_FILES or _is_hub_id(name, path)


def _is_hub_id(name: str | os.PathLike[str], path: Path) -> bool:
    shaped = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not _FILE_ENDING.search(name)
    return bool(shaped) and not path.parent.exists()


def has_stored_images(data: Any) -> bool:
    """Whether it is a `Dataset` with images, whose rows no format or transform changes as they are read."""
    if not hasattr(data, "to_list") or "Image(" not in repr(getattr(data, "features", "")):
        return False
    form = getattr(data, "format", {})
    return form.get("type") is None and form.get("columns") == data.column_names


def read_dataset(
    path: Path, subset: str | None, split: str | None, preferred: Sequence[str], notes: list[str]
) -> list[dict[str, Any]]:
    """The rows of `split`, or of the only split, or of the first among `preferred`."""
    with _reading(path):
        loaded = _load(path, subset)
        if isinstance(loaded, Mapping):
            loaded = loaded[_split(path, list(loaded), split, preferred, notes)]
        elif split is not None:
            raise ModelingError(f"split={split!r} cannot apply: {path} has no splits.")
        return [_without_nulls(row, loaded.features) for row in loaded.to_list()]


def text_files_of(
    path: Path, subset: str | None, split: str | None, preferred: Sequence[str], notes: list[str]
) -> list[Path]:
    """The CSV or JSON files of a folder's split, if it has such. `datasets` would make a number of "007"."""
    if not path.is_dir() or any((path / name).exists() for name in _SAVED):
        return []
    with _reading(path):
        import datasets

        builder = datasets.load_dataset_builder(path.as_posix(), subset)
        if builder.name not in ("csv", "json"):
            return []
        splits = {str(name): files for name, files in builder.config.data_files.items()}
        return list(map(Path, splits[_split(path, list(splits), split, preferred, notes)]))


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


def _load(path: Path, subset: str | None) -> Any:
    import datasets
    import pyarrow.parquet

    is_file, saved = path.suffix.lower() in ARROW_FILES and not path.is_dir(), any((path / f).exists() for f in _SAVED)
    if not (is_file or saved):
        return datasets.load_dataset(path.as_posix(), subset)
    if subset is not None:
        raise ModelingError(f"subset={subset!r} cannot apply: {path} has no subsets.")
    if saved:
        return datasets.load_from_disk(str(path))
    if path.suffix.lower() == ".arrow":
        return datasets.Dataset.from_file(str(path))
    return datasets.Dataset(pyarrow.parquet.read_table(path))


def _split(path: Path, names: list[str], split: str | None, preferred: Sequence[str], notes: list[str]) -> str:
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
