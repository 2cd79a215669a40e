"""What a Trainer's output folder holds, and which base its checkpoints belong on."""

import hashlib
import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from modeling.errors import ModelingError
from modeling.evaluation.identity import file_fingerprints
from modeling.evaluation.store import digest
from modeling.loading.source import Source, trainer_checkpoints
from modeling.loading.weight_files import ADAPTER_CONFIG, find_weight_files
from modeling.lora.base import Base, as_base, doubt_about, find_base, quantised_as_trained, real_path
from modeling.lora.files import names_same_model, open_adapter, read_config
from modeling.lora.folders import has_weights, run_checkpoints, trained_files
from modeling.lora.provenance import Provenance, continues, read_provenance
from modeling.options.loading import LoadOptions

_READ_FILES = ("model", "safetensors", "config", "token", "vocab", "merges", "template")
"""Parts of the names of the files that loading reads."""


class Checkpoint(NamedTuple):
    """A row of a sweep: a checkpoint, the base or the baseline. Or a model of a comparison."""

    name: str
    step: int
    source: Source
    is_adapter: bool
    base: Base | None
    """The weights that are loaded for it. None for an adapter whose base is not known."""
    problem: str | None = None
    """Why its folder holds no one model, if that is so."""
    options: LoadOptions | None = None
    """In a comparison, its own load options."""

    @classmethod
    def of_base(cls, name: str, base: Base) -> "Checkpoint":
        return cls(name, 0, base.folders[0], False, base)


def fingerprint(source: Source) -> str:
    """Changes when a file that could affect results does. A hub folder is named after its commit."""
    wanted = (source.fetch(file) for file in source.files if any(part in file for part in _READ_FILES))
    return hashlib.sha256(ascii(file_fingerprints(wanted) if source.local else source.folder).encode()).hexdigest()


def base_fingerprints(base: Base | None) -> list[Any]:
    return [*map(fingerprint, base.folders), base.quantize] if base else []


def find_checkpoints(folder: Path, options: LoadOptions) -> list[Checkpoint]:
    """Every checkpoint by step, and then the final model if the folder itself holds one."""
    checkpoints = [_checkpoint(*found, options) for found in run_checkpoints(folder)]
    step = trainer_state(Source(folder)).get("global_step")
    step = step if isinstance(step, int) else checkpoints[-1].step if checkpoints else 1
    final = _checkpoint("final", step, Source(folder), options)
    # axolotl writes the configs when training begins. A subfolder beside checkpoints may be any export.
    is_above = real_path(final.source) == os.path.realpath(folder)
    if has_weights(final.source) and (is_above or not checkpoints):
        checkpoints.append(final)
    if not checkpoints:
        raise ModelingError(f"{folder} holds no checkpoint-N folder and no model. Name the Trainer's output_dir.")
    return checkpoints


def find_run(folder: Path) -> Path:
    """ms-swift makes a folder such as v0-20250101-120000 for each training in its output_dir."""
    if not os.path.isdir(folder):
        raise ModelingError(f"There is no folder {folder}.")
    trainings = [] if trainer_checkpoints(folder) else sorted(folder.glob("v[0-9]*-[0-9]*-[0-9]*/"))
    if len(trainings) > 1:
        raise ModelingError(f"{folder} holds {len(trainings)} trainings. Name one, such as {trainings[-1]}.")
    return trainings[0] if trainings else folder


def _checkpoint(name: str, step: int, source: Source, options: LoadOptions) -> Checkpoint:
    problem = None
    try:
        source = trained_files(source, options.hub, options.base)
    except ModelingError as error:
        problem = str(error)
    is_adapter = ADAPTER_CONFIG in source
    return Checkpoint(name, step, source, is_adapter, None if is_adapter else Base(source), problem)


def trainer_state(source: Source) -> dict[str, Any]:
    """The file may be missing or half written."""
    with suppress(ModelingError):
        return source.json("trainer_state.json")
    return {}


def history_key(source: Source, step: int) -> str | None:
    """A digest of the losses that were logged before `step`, which tells one training from another in its folder."""
    with suppress(AttributeError, KeyError, TypeError):
        log = trainer_state(source)["log_history"]
        return digest([entry["loss"] for entry in log if "loss" in entry and entry["step"] < step])
    return None


def logged_losses(folders: Sequence[Path]) -> dict[str, list[tuple[float, float]]]:
    """The steps and values of `loss` and `eval_loss`, from the last of the folders that has the Trainer's log."""
    for folder in reversed(folders):
        with suppress(ModelingError, AttributeError, KeyError, TypeError, ValueError):
            log = trainer_state(Source(folder))["log_history"]
            losses = {
                name: [(float(e["step"]), float(e[name])) for e in log if name in e] for name in ("loss", "eval_loss")
            }
            return {name: [entry for entry in logged if math.isfinite(sum(entry))] for name, logged in losses.items()}
    return {}


def find_rows(
    checkpoints: list[Checkpoint], baseline: Any, options: LoadOptions
) -> tuple[Base | None, list[Checkpoint]]:
    """The run's base, if it is known; and the rows, from the one that the others are compared with."""
    source = None if baseline is None else _baseline_source(baseline, options)
    adapters = _readable_adapters(checkpoints)
    base = _find_run_base(checkpoints, adapters, source, options)
    checkpoints = [checkpoint._replace(base=checkpoint.base or base) for checkpoint in checkpoints]
    if source is None:
        return base, [Checkpoint.of_base("base", base), *checkpoints] if base else checkpoints
    others = [checkpoint for checkpoint in checkpoints if real_path(checkpoint.source) != real_path(source)]
    return base, [_baseline_row(source, base, adapters, options), *others]


def notes_on_base(base: Base | None, rows: list[Checkpoint], options: LoadOptions) -> list[str]:
    adapters = [row for row in rows if row.is_adapter and row.name != "baseline"]
    doubt = base and options.base is not None and doubt_about(base, _run_provenance(adapters))
    quantised = base and base.quantize and f"The base was quantised as {base.quantize}, as it was in training."
    return [str(note) for note in (doubt, quantised) if note]


def _baseline_source(name: str | os.PathLike[str], options: LoadOptions) -> Source:
    source = trained_files(Source(name, **options.hub), options.hub)
    if ADAPTER_CONFIG not in source:
        if "config.json" not in source:
            steps = trainer_checkpoints(source.folder)
            advice = f" Name one of its checkpoints, such as {steps[-1][1]}." if steps else ""
            raise ModelingError(f"The baseline {source} holds neither a model nor an adapter.{advice}")
        find_weight_files(source)
    return source


def _readable_adapters(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """The adapters whose configs can be read. A damaged one fails later, as a row of its own."""
    readable, problems = [], []
    for checkpoint in (checkpoint for checkpoint in checkpoints if checkpoint.is_adapter):
        try:
            read_config(checkpoint.source)
            readable.append(checkpoint)
        except ModelingError as error:
            problems.append(error)
    if len(problems) == len(checkpoints):
        raise problems[0]
    return readable


def _find_run_base(
    checkpoints: list[Checkpoint], adapters: list[Checkpoint], baseline: Source | None, options: LoadOptions
) -> Base | None:
    """The model that the run started from. None for full weights that do not say what that was."""
    provenance = _run_provenance(adapters)
    if options.base is not None:
        base = as_base(Source(options.base, options.revision, options.subfolder, **options.hub), options.hub)
        return quantised_as_trained(checkpoints[0].source, provenance, base, options) if adapters else base
    if options.revision or options.subfolder:
        raise ModelingError("In a sweep, revision and subfolder apply to the model that base= (--base) names.")
    if not adapters:
        return _base_of_full_weights(checkpoints, options)
    first, *others = ((checkpoint.name, read_config(checkpoint.source).base) for checkpoint in adapters)
    for name, trained_on in others:
        if not names_same_model(str(trained_on), str(first[1])):
            raise ModelingError(
                f"{first[0]} was trained on {first[1]}, but {name} on {trained_on}. "
                "If these are one model, name it with base= (--base)."
            )
    candidates = []
    with suppress(ModelingError):
        candidates = [as_base(baseline, options.hub)] if baseline else []
    base = find_base(adapters[0].source, options, candidates, provenance)
    if baseline and ADAPTER_CONFIG in baseline and not provenance.weights:
        on_this_base = not candidates or base.equals(candidates[0]._replace(merged=candidates[0].merged[:-1]))
        if on_this_base and not _is_continued(baseline, adapters):
            raise ModelingError(
                f"As far as its weights show, the run does not continue the baseline {baseline}. Was that adapter "
                f"merged into the base before training? If so, pass base= (--base) {baseline}, or else {base.weights}."
            )
    return base


def _is_continued(baseline: Source, adapters: list[Checkpoint]) -> bool:
    """A checkpoint of the run itself counts too. TRL saves where a continued adapter began, as `ref`."""
    if any(real_path(checkpoint.source) == real_path(baseline) for checkpoint in adapters):
        return True
    earlier = open_adapter(baseline)
    for checkpoint in adapters:
        with suppress(ModelingError):
            has_ref = "ref" in checkpoint.source.subfolders_with(ADAPTER_CONFIG)
            starts = [checkpoint.source, *([checkpoint.source.below("ref")] if has_ref else [])]
            return any(continues(open_adapter(start), earlier) for start in starts)
    return False


def _run_provenance(adapters: list[Checkpoint]) -> Provenance:
    """The first record among the checkpoints that can be read."""
    for checkpoint in adapters:
        with suppress(ModelingError):
            if (provenance := read_provenance(checkpoint.source)) != Provenance():
                return provenance
    return Provenance()


def _base_of_full_weights(checkpoints: list[Checkpoint], options: LoadOptions) -> Base | None:
    """The callback's record or the config may name it, or the config of an adapter that is merged into them."""
    for source in (checkpoint.source for checkpoint in checkpoints):
        with suppress(ModelingError):
            name = read_provenance(source).base or source.json("config.json").get("_name_or_path")
            if source.local and ADAPTER_CONFIG in (whole := Source(source.folder)):
                name = read_config(whole).base or name
            return as_base(Source(name or "", **options.hub), options.hub)
    return None


def _baseline_row(source: Source, base: Base | None, adapters: list[Checkpoint], options: LoadOptions) -> Checkpoint:
    """An adapter goes on the run's base, unless it belongs on another."""
    if base and real_path(base.folders[0]) == real_path(source):
        return Checkpoint.of_base("baseline", base)
    if ADAPTER_CONFIG not in source:
        return Checkpoint.of_base("baseline", Base(source))
    named = [str(read_config(checkpoint.source).base) for checkpoint in adapters]
    names_the_same = base and not base.merged and str(read_config(source).base) in (*named, str(base))
    if _is_continued(source, adapters) or (names_the_same and not read_provenance(source).weights):
        return Checkpoint("baseline", 0, source, True, base)
    try:
        baseline_base = find_base(source, options.replace(base=None), [base] if base else [])
    except ModelingError:
        if options.base is None:
            raise
        return Checkpoint("baseline", 0, source, True, base)
    is_shared = base and baseline_base.equals(base) and baseline_base.quantize in (None, base.quantize)
    return Checkpoint("baseline", 0, source, True, base if is_shared else baseline_base)
