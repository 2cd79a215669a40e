"""`sweep`: evaluates the base and every checkpoint of a run in one loaded model, and compares them."""

import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack
from urllib.parse import quote

from modeling.errors import ModelingError, printable
from modeling.evaluation.data.rows import Data
from modeling.evaluation.sweep.checkpoints import Checkpoint, find_checkpoints, find_rows, find_run
from modeling.evaluation.sweep.comparison import Sweep, Sweeps
from modeling.evaluation.sweep.results import Workspace
from modeling.evaluation.sweep.run_results import Run, RunResults
from modeling.evaluation.sweep.session import Session, pick, refuse_unknown
from modeling.evaluation.sweep.watch import saved_checkpoints
from modeling.evaluation.tasks.task import Task
from modeling.interrupts import interruptible
from modeling.options.evaluation import RunKeywords, RunOptions, SweepKeywords
from modeling.options.loading import LoadKeywords, LoadOptions
from modeling.user_files import user_path


@interruptible
def sweep(
    run_folder: str | os.PathLike[str],
    data: Data | Sequence[os.PathLike[str]] | Mapping[str, Data],
    *,
    progress: bool = True,
    **options: Unpack[SweepKeywords],
) -> Any:
    """Compare every checkpoint of a Trainer's output folder with the base, or with the model or adapter `baseline`.

    For a file or a list of examples it returns a `Sweep`; for a list of files or a dict of data by name, `Sweeps`.
    Each example's record is stored when it is finished, and never computed again while its model and settings stay.
    """
    refuse_unknown(options, SweepKeywords)
    checked, load_options = RunOptions(**pick(options, RunKeywords)), LoadOptions(**pick(options, LoadKeywords))
    folder = user_path(run_folder)
    folder = find_run(folder) if folder.exists() or not checked.watch else folder
    checkpoints = [] if checked.watch else find_checkpoints(folder, load_options)
    session = Session(data, options, folder / "sweep", checked.baseline is not None, progress)
    if not checked.watch:
        return _sweep(session, folder, checkpoints, checked.baseline)
    if session.progress:
        print(printable(f"Watching {folder} until its training ends."), file=sys.stderr)
    passes = 0
    for run, checkpoints, is_last in saved_checkpoints(folder, load_options, session.all_ranks):
        result = _sweep(session, run, checkpoints, checked.baseline)
        if (passes := passes + 1) == 1 and is_last:
            first = result if isinstance(result, Sweep) else next(iter(result.values()))
            first.notes.append(f"The training in {run} had ended before the watch began. A new one needs a new folder.")
        if session.progress and not is_last:
            print(printable(f"{result}\nReport: {result.report}\n"), file=sys.stderr)
    return result


def _sweep(session: Session, folder: Path, checkpoints: list[Checkpoint], baseline: Any) -> Sweep | Sweeps:
    seen = session.all_ranks.gather("sweep", {row.name for row in checkpoints})  # Training may add one meanwhile.
    if not (checkpoints := [row for row in checkpoints if all(row.name in names for names in seen)]):
        raise ModelingError(f"No checkpoint of {folder} is there on every rank's machine.")
    base, rows = find_rows(checkpoints, baseline, session.load_options)
    run = Run(folder, base, [row.source for row in checkpoints], session.load_options)

    def results_of(workspace: Workspace, name: str, task: Task) -> RunResults:
        return RunResults(workspace, task, run, session.destination / "results" / quote(name, safe=""))

    subject = [os.path.relpath(folder, session.destination), rows[0].name, str(rows[0].source)]
    return session.run(rows, results_of, subject)
