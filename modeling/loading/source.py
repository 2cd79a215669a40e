"""Where a model's files are."""

import json
import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from modeling.errors import ModelingError

MAX_JSON_BYTES = 64 << 20


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(24) == b"version https://git-lfs.":
            raise ModelingError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")


def text_encoding(path: Path) -> str:
    """UTF-8, unless the first bytes say otherwise."""
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))


def unambiguous_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """An `object_pairs_hook`. Without it, the last of two values for a key silently wins."""
    content = dict(pairs)
    for key, value in pairs if len(content) < len(pairs) else ():
        if value is not content[key] and value != content[key]:
            raise ValueError(f"the key {key!r:.60} is given twice, as {value!r:.60} and as {content[key]!r:.60}")
    return content


def read_json(path: Path) -> dict[str, Any]:
    """A JSON object, in any Unicode encoding, with or without a byte order mark."""
    try:
        refuse_lfs_pointer(path)
        if path.stat().st_size > MAX_JSON_BYTES:
            raise ModelingError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 20} MiB for a JSON file.")
        content = json.loads(path.read_bytes(), object_pairs_hook=unambiguous_object)
    except OSError as error:
        raise ModelingError(f"{path} cannot be read: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise ModelingError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise ModelingError(f"{path} must hold a JSON object, not a {type(content).__name__}.")
    return content


def user_path(name: str | os.PathLike[str]) -> Path:
    """With ~ expanded. One that names no user stays, and is then simply not found."""
    return Path(os.path.expanduser(name))


def list_folder(folder: Path) -> list[Path]:
    try:
        return list(folder.iterdir())
    except OSError as error:
        raise ModelingError(f"{folder} cannot be read: {error.strerror}.") from error


def trainer_checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """The checkpoint-N folders of a Trainer's output folder, by step."""
    found = ((re.fullmatch(r"checkpoint-(\d+)", path.name), path) for path in list_folder(folder))
    return sorted((int(match[1]), path) for match, path in found if match and os.path.isdir(path))


class Source:
    """A folder, or a hub repository whose files are downloaded one by one as they are asked for."""

    def __init__(
        self, name: str | os.PathLike[str], revision: str | None = None, subfolder: str = "", **hub: Any
    ) -> None:
        """`hub` holds the token, cache_dir and local_files_only of huggingface_hub."""
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise ModelingError(f"A model is named by a folder or a hub id, not by {name!r}.")
        self.name, self.subfolder = os.fspath(name), subfolder
        self._hub = {"revision": revision, **hub}
        local = user_path(name)
        self.local = os.path.exists(local)
        if self.local:
            self.folder = local / subfolder
            if not os.path.isdir(self.folder):
                raise ModelingError(f"{self.folder} is not a folder. Name the folder that holds config.json.")
            if revision not in (None, "main"):
                raise ModelingError(f"revision={revision!r} applies to hub ids, but {self.name} is a local folder.")
            self.files = {path.name for path in list_folder(self.folder)}
        else:
            self._open_repository(is_path=not isinstance(name, str))

    def __str__(self) -> str:
        return str(PurePosixPath(self.name, self.subfolder))

    def __contains__(self, file: str) -> bool:
        return file in self.files

    def fetch(self, file: str) -> Path:
        """The local path of one of `files`."""
        if file not in self.files:
            raise ModelingError(f"{self} has no {file}.")
        if not self.local and not (self.folder / file).exists():
            from huggingface_hub import hf_hub_download

            try:
                return Path(hf_hub_download(self.name, file, subfolder=self.subfolder or None, **self._hub))
            except Exception as error:
                raise ModelingError(f"{file} of {self} cannot be downloaded: {error}") from error
        return self.folder / file

    def fetch_all(self, files: Iterable[str]) -> list[Path]:
        with ThreadPoolExecutor(4) as pool:
            return list(pool.map(self.fetch, files))

    def json(self, file: str) -> dict[str, Any]:
        return read_json(self.fetch(file))

    def _open_repository(self, is_path: bool) -> None:
        if is_path or self.name.count("/") > 1 or self.name.startswith((".", "/", "~")) or "\\" in self.name:
            raise ModelingError(f"There is no folder {self.name}.")
        from huggingface_hub import HfApi, hf_hub_download, snapshot_download

        try:
            if self._hub.get("local_files_only"):
                raise FileNotFoundError("it is not in the cache, and local_files_only is set")
            api = HfApi(token=self._hub.get("token"))
            listed = [PurePosixPath(file) for file in api.list_repo_files(self.name, revision=self._hub["revision"])]
            self.files = {file.name for file in listed if file.parent == PurePosixPath(self.subfolder)}
            # One small file settles the commit, and with it the folder that all the others go to.
            config = "adapter_config.json" if "adapter_config.json" in self.files else "config.json"
            self.folder = Path(hf_hub_download(self.name, config, subfolder=self.subfolder, **self._hub)).parent
        except Exception as error:
            try:
                offline: dict[str, Any] = self._hub | {"local_files_only": True}
                cached = snapshot_download(self.name, allow_patterns=[], **offline)
                self.folder = Path(cached, self.subfolder)
                self.files = {path.name for path in self.folder.iterdir()}
            except Exception:
                reason = " ".join(str(error).split())
                raise ModelingError(f"{self} is neither a folder nor a model that the hub gives: {reason}") from error
