"""Follows the output folder of a training that is still running."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from time import sleep

from modeling.errors import ModelingError
from modeling.evaluation.sweep.checkpoints import Checkpoint, find_checkpoints, find_run, fingerprint, trainer_state
from modeling.loading.source import Source
from modeling.lora.folders import has_weights
from modeling.options.loading import LoadOptions
from modeling.parallel.process_group import Ranks

POLL_SECONDS = 2.0
"""A checkpoint is taken once its files have not changed for so long."""
_COPYING_SECONDS = 300
"""Checkpoints that are copied to another place may arrive in any order, within this time."""


def saved_checkpoints(
    folder: Path, options: LoadOptions, all_ranks: Ranks
) -> Iterator[tuple[Path, list[Checkpoint], bool]]:
    """The run, its whole checkpoints, and whether the training has ended: each time that there is a new one."""
    before, reported = dict[str, str](), dict[str, str]()
    while True:
        run, checkpoints = find_run(folder) if folder.is_dir() else folder, []
        with suppress(ModelingError, OSError):  # There is no checkpoint yet, or one is being removed.
            checkpoints = find_checkpoints(run, options)
        now = _fingerprints(run, checkpoints)
        whole = {name: stamp for name, stamp in now.items() if before.get(name) == stamp}
        has_ended = bool(whole) and whole == now and _has_ended(run, checkpoints)
        whole, has_ended = all_ranks.gather("sweep", (whole, has_ended))[0]
        if has_ended or whole.items() - reported.items():
            reported = whole
            yield run, [row for row in checkpoints if has_ended or row.name in whole], has_ended
        if has_ended:
            return
        before = now
        sleep(POLL_SECONDS)


def _fingerprints(run: Path, checkpoints: Sequence[Checkpoint]) -> dict[str, str]:
    """Of those that have weights. The Trainer writes its state last, so it is awaited if earlier ones have theirs."""
    found, awaits_state = {}, False
    for row in checkpoints:
        with suppress(ModelingError, OSError):
            has_state = bool(trainer_state(Source(folder))) if (folder := run / row.name).is_dir() else None
            is_early = awaits_state and has_state is False and row is checkpoints[-1]
            awaits_state = awaits_state or bool(has_state)
            if has_weights(row.source) and not is_early:
                found[row.name] = f"{fingerprint(row.source)} {has_state}"
    return found


def _has_ended(run: Path, checkpoints: Sequence[Checkpoint]) -> bool:
    """The last checkpoint's state says so, or a final model is newer than it. An older one is an earlier training's."""
    saved = [run / row.name for row in checkpoints if row.name != "final"]
    with suppress(ModelingError, OSError, KeyError, TypeError):
        if checkpoints[-1].name == "final":
            weights = (path for path in run.iterdir() if path.suffix in (".safetensors", ".bin"))
            written = max((path.stat().st_mtime for path in weights if "model" in path.name), default=0)
            if all(written >= folder.stat().st_mtime for folder in saved):
                return True
        if max(folder.stat().st_mtime for folder in saved) > saved[-1].stat().st_mtime + _COPYING_SECONDS:
            return False  # Another training is writing over the first checkpoints.
        state = trainer_state(Source(saved[-1]))
        control = state.get("stateful_callbacks", {}).get("TrainerControl", {}).get("args", {})
        return bool(control.get("should_training_stop")) or state["global_step"] >= state["max_steps"] > 0
    return False
