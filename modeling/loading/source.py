"""Where a model's files are."""

import os
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any

from modeling.errors import ModelingError
from modeling.user_files import list_folder, read_json, user_path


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
