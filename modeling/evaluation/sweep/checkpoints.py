"""What a Trainer's output folder holds."""

import hashlib
import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from modeling.errors import ModelingError
from modeling.evaluation.sweep.results import file_marks
from modeling.loading.source import Source, trainer_checkpoints
from modeling.loading.weight_files import ADAPTER_CONFIG, find_weight_files
from modeling.lora.files import find_base, names_same_model, read_config
from modeling.options.loading import LoadOptions

_READ_FILES = ("model", "safetensors", "config", "token", "vocab", "merges", "template")
"""Parts of the names of the files that loading reads."""


class Saved(NamedTuple):
    """A row of a sweep: a checkpoint, the base or the baseline."""

    name: str
    step: int
    source: Source
    base: Source | None = None
    """Set for an adapter whose base is not the run's."""

    @property
    def is_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.source

    @property
    def fingerprint(self) -> str:
        """Changes when a file that could affect results does. A hub folder is named after its commit."""
        source = self.source
        wanted = (source.folder / file for file in source.files if any(part in file for part in _READ_FILES))
        return hashlib.sha256(ascii(file_marks(wanted) if source.local else source.folder).encode()).hexdigest()


def find_saved(folder: Path) -> list[Saved]:
    """Every checkpoint-N by step, and then the final model if the folder itself holds one."""
    if not os.path.isdir(folder):
        raise ModelingError(f"There is no folder {folder}.")
    saved = [Saved(path.name, step, Source(path)) for step, path in trainer_checkpoints(folder)]
    if ADAPTER_CONFIG in (top := Source(folder)) or "config.json" in top:
        step = None
        with suppress(ModelingError):  # It may be missing or half written, and tells nothing but the step.
            step = top.json("trainer_state.json").get("global_step")
        saved.append(Saved("final", step if isinstance(step, int) else saved[-1].step if saved else 1, top))
    if not saved:
        raise ModelingError(f"{folder} holds no checkpoint-N folder and no model. Name the Trainer's output_dir.")
    return saved


def find_run_base(saved: list[Saved], settings: LoadOptions) -> Source | None:
    """The model that the run started from. None for full weights that do not say what they started from."""
    if settings.base is not None:
        return Source(settings.base, settings.revision, settings.subfolder, **settings.hub)
    if settings.revision or settings.subfolder:
        raise ModelingError("In a sweep, revision and subfolder apply to the model that base= (--base) names.")
    configs, problems = [], []
    for checkpoint in saved:
        try:
            configs += [(checkpoint, read_config(checkpoint.source))] if checkpoint.is_adapter else []
        except ModelingError as error:
            problems.append(error)
    if problems and len(problems) == len(saved):
        raise problems[0]
    for checkpoint, config in configs[1:]:
        if not names_same_model(str(config.base), str(configs[0][1].base)):
            raise ModelingError(
                f"{configs[0][0].name} was trained on {configs[0][1].base}, but {checkpoint.name} on {config.base}. "
                "If these are one model, name it with base= (--base)."
            )
    if configs:
        return find_base(configs[0][0].source, configs[0][1], settings)
    for checkpoint in saved:
        with suppress(ModelingError):
            return Source(checkpoint.source.json("config.json").get("_name_or_path") or "", **settings.hub)
    return None


def same_folder(source: Source, other: Source) -> bool:
    return os.path.realpath(source.folder) == os.path.realpath(other.folder)


def find_baseline(
    name: str | os.PathLike[str], saved: list[Saved], base: Source | None, settings: LoadOptions
) -> Saved:
    """An adapter goes on the run's base, unless it names another one than the run does."""
    source = Source(name, **settings.hub)
    if ADAPTER_CONFIG not in source:
        if "config.json" not in source:
            checkpoints = trainer_checkpoints(source.folder)
            advice = f" Name one of its checkpoints, such as {checkpoints[-1][1]}." if checkpoints else ""
            raise ModelingError(f"The baseline {source} holds neither a model nor an adapter.{advice}")
        find_weight_files(source)
        return Saved("baseline", 0, base if base and same_folder(base, source) else source)
    config, named = read_config(source), []
    for checkpoint in saved:
        with suppress(ModelingError):
            named += [str(read_config(checkpoint.source).base)] if checkpoint.is_adapter else []
    if base and str(config.base) in (*named, str(base)):
        return Saved("baseline", 0, source)
    try:
        baseline_base = find_base(source, config, settings.replace(base=None))
    except ModelingError:
        if settings.base is None:
            raise
        return Saved("baseline", 0, source)
    return Saved("baseline", 0, source, None if base and same_folder(base, baseline_base) else baseline_base)
