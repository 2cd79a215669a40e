"""Where a model's files are: a local folder, or a repository on the hub."""

import os
import re
import warnings
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path, PurePosixPath
from typing import Any, Self

from modeling.errors import ModelingError
from modeling.options.loading import LoadOptions
from modeling.user_files import list_folder, read_json, user_path

CONFIGS = ("adapter_config.json", "config.json", "tokenizer_config.json")


def trainer_checkpoints(folder: Path) -> list[tuple[int, Path]]:
    """The checkpoints in a trainer's output folder, by step: transformers', or else verl's or torchtune's."""
    folders = [path for path in list_folder(folder) if os.path.isdir(path)]
    for prefix in ("checkpoint-", "global_step_", "step_", "epoch_"):
        matches = ((re.fullmatch(rf"{prefix}(\d+)", path.name), path) for path in folders)
        # epoch_0 is saved after one epoch.
        if checkpoints := sorted((int(match[1]) + (prefix == "epoch_"), path) for match, path in matches if match):
            return checkpoints
    return []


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
        self._nested: list[str] = []
        self._unlisted = False
        """The hub serves files but does not list them, so each is asked for by name."""
        self._hub_error = ""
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

    @classmethod
    def with_options(cls, name: str | os.PathLike[str], options: LoadOptions) -> Self:
        return cls(name, options.revision, options.subfolder, **options.hub)

    def below(self, folder: str) -> Self:
        """A subfolder that one of the files names."""
        if (path := PurePosixPath(folder)).is_absolute() or ".." in path.parts:
            raise ModelingError(f"{self} names the folder {folder!r}, which is not inside it.")
        return type(self)(self.name, subfolder=str(PurePosixPath(self.subfolder, folder)), **self._hub)

    def __str__(self) -> str:
        return str(PurePosixPath(self.name, self.subfolder))

    def __contains__(self, file: str) -> bool:
        if file not in self.files and self._unlisted and self._on_hub(file):
            self.files.add(file)
        return file in self.files

    def subfolders_with(self, file: str) -> list[str]:
        """The names of the folders directly below that hold `file`."""
        paths = [PurePosixPath(path.parent.name, file) for path in self.folder.glob(f"*/{file}")]
        paths += map(PurePosixPath, self._nested)
        return sorted({path.parts[0] for path in paths if path.parts[1:] == (file,)})

    def lacks(self, message: str) -> ModelingError:
        """The error for something that is missing. It says so if only the cache could be searched."""
        return ModelingError(
            f"{message} Only the cache was searched: {self._hub_error}" if self._hub_error else message
        )

    def warn_if_uncached(self, what: str) -> None:
        """Warn of an optional file that is missing, if only the cache could be searched."""
        if self._hub_error:
            warnings.warn(str(self.lacks(f"{self} has no {what}.")), stacklevel=2)

    def fetch(self, file: str) -> Path:
        """The local path of one of `files`."""
        if file not in self:
            raise self.lacks(f"{self} has no {file}.")
        return self._download(file)

    def fetch_folder(self, folder: str) -> None:
        """Download the files of a subfolder, if there is one."""
        if self._unlisted and not (self.folder / folder).exists():
            warnings.warn(f"The hub fails to list {self}. If it has a folder {folder}, that is left out.", stacklevel=2)
        for file in self._nested:
            if file.startswith(f"{folder}/"):
                self._download(file)

    def _download(self, file: str) -> Path:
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
        try:
            if self._hub.get("local_files_only"):
                self._open_cache(FileNotFoundError("it is not in the cache, and local_files_only is set"))
            else:
                self._open_hub()
        except Exception as error:
            raise ModelingError(f"{self} is neither a folder nor a model that the hub gives: {_line(error)}") from error

    def _open_hub(self) -> None:
        from huggingface_hub import hf_hub_download

        try:
            self._list()
            config = next((file for file in CONFIGS if file in self.files), "config.json")
            # A gated repository lists its files for anyone.
            self._metadata(config)
        except Exception as error:
            self._unlisted = _is_server_error(error)
            try:
                self.files = set()
                config = next(file for file in CONFIGS if file in self)
            except (StopIteration, ModelingError):
                return self._open_cache(error)
        # One small file settles the commit, and with it the folder that all the others go to.
        self.folder = Path(hf_hub_download(self.name, config, subfolder=self.subfolder, **self._hub)).parent

    def _list(self) -> None:
        from huggingface_hub import HfApi, constants

        api = HfApi(token=self._hub.get("token"))
        info = api.model_info(self.name, revision=self._hub["revision"], timeout=constants.HF_HUB_ETAG_TIMEOUT)
        paths = [PurePosixPath(file.rfilename) for file in info.siblings or ()]
        inside = [str(path.relative_to(self.subfolder)) for path in paths if path.is_relative_to(self.subfolder)]
        self.files = {file for file in inside if "/" not in file}
        self._nested = [file for file in inside if "/" in file]

    def _metadata(self, file: str) -> None:
        """Raises unless the hub would serve the file."""
        from huggingface_hub import constants, get_hf_file_metadata, hf_hub_url

        url = hf_hub_url(self.name, file, subfolder=self.subfolder, revision=self._hub["revision"])
        get_hf_file_metadata(url, token=self._hub.get("token"), timeout=constants.HF_HUB_ETAG_TIMEOUT)

    def _on_hub(self, file: str) -> bool:
        from huggingface_hub.errors import EntryNotFoundError

        try:
            self._metadata(file)
        except EntryNotFoundError:
            return False
        except Exception as error:
            raise ModelingError(f"{file} of {self} cannot be downloaded: {_line(error)}") from error
        return True

    def _open_cache(self, cause: Exception) -> None:
        """Go on with the cached files. Without a config among them, `cause` is the error."""
        from huggingface_hub import try_to_load_from_cache

        self._nested, self._unlisted, self._hub_error = [], False, _line(cause)
        for config in CONFIGS:
            file = str(PurePosixPath(self.subfolder, config))
            found = try_to_load_from_cache(self.name, file, self._hub.get("cache_dir"), self._hub["revision"])
            if isinstance(found, str):
                self.folder = Path(found).parent
                self.files = {path.name for path in list_folder(self.folder)}
                return
        raise cause


def _line(error: Exception) -> str:
    return " ".join(str(error).split()) or type(error).__name__


def _is_server_error(error: Exception) -> bool:
    status = getattr(getattr(error, "response", None), "status_code", 0)
    return status == 429 or status >= 500
