"""`batch`: reads rows, has them computed here or on replicas, and writes their lines."""

import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Unpack

from tqdm.auto import tqdm

from modeling import checks
from modeling.api.language_model import LanguageModel
from modeling.api.text.chat_template import take_template_variables
from modeling.api.text.structured_output import checked_grammar
from modeling.batch_jobs.executors import executor
from modeling.batch_jobs.inputs import Inputs, Window, expected_rows
from modeling.batch_jobs.output import OutputFile, line_end, line_start
from modeling.batch_jobs.worker import CALL_ROWS, Piece, Results, result_names
from modeling.collector import fewer_collections
from modeling.errors import ModelingError
from modeling.evaluation.data.rows import Data
from modeling.evaluation.spool import batched
from modeling.interrupts import interruptible
from modeling.options.batch import BatchAndLoadKeywords, BatchOptions, RowGenerationKeywords
from modeling.options.replicas import ModelSourceKeywords
from modeling.options.sampling import CONSTRAINTS, TRUNCATION, CompletionOptions, ToolKeywords
from modeling.replicas.source import model_source

_CHANGE_NO_ROW = ("split", "subset", "limit")


@dataclass(frozen=True)
class BatchResult:
    """`rows` counts the lines of `output`. Of them, `errors` have an error, and `resumed` are an earlier run's."""

    output: Path
    rows: int
    errors: int
    resumed: int
    notes: list[str]


@interruptible
def batch(
    model: LanguageModel | str | os.PathLike[str],
    data: Data,
    output: str | os.PathLike[str],
    *,
    progress: bool = False,
    **options: Unpack[BatchAndLoadKeywords],
) -> BatchResult:
    """Write a JSON line for each row of `data`, in order: its columns, and `output` and `finish_reason`, or `error`.

    `model` is a loaded model, or a hub id or folder, which takes the options of `from_pretrained`. A second call goes
    on where the first stopped, and refuses another model, other options or other data.
    """
    of_model = {name: options.pop(name) for name in options.keys() & ModelSourceKeywords.__annotations__}  # type: ignore[misc]
    checked, (load_options, replicas) = BatchOptions(**options), model_source(model, of_model)
    file = OutputFile(output, data, checked_settings(checked))
    inputs = Inputs(data, checked, load_options.hub)
    with ExitStack() as stack:
        stack.enter_context(file.opened())
        job = _Job(inputs, file, result_names(checked))
        windows = job.skip_written(stack.enter_context(closing(inputs.windows())))
        runner = stack.enter_context(executor(model, load_options, replicas, checked))
        file.begin(runner.model_key)
        stack.enter_context(fewer_collections())
        resumed, shown = file.rows, checks.flag("progress", progress)
        total = expected_rows(data, checked.limit) if shown else None
        pace = {"smoothing": 0.05, "mininterval": 0.1 if sys.stderr.isatty() else 10}  # A log keeps every update.
        bar = stack.enter_context(tqdm(total=total, initial=resumed, unit="row", disable=not shown, **pace))
        for results in stack.enter_context(closing(runner.run(job.pieces(windows)))):
            job.finish(results)
            bar.update(job.rows_read - job.unfinished - bar.n)
        bar.total = bar.n = file.rows
        file.end()
    if inputs.error:
        kept = f"The {file.rows:,} rows before it are in {file.path}."
        if isinstance(inputs.error, ModelingError):
            raise ModelingError(f"{inputs.error} {kept}") from inputs.error
        inputs.error.add_note(kept)
        raise inputs.error
    return BatchResult(file.path, file.rows, file.errors, resumed + job.stored, job.notes())


def checked_settings(options: Any) -> dict[str, Any]:
    """The options that decide a row's result, once those that would have no effect are refused."""
    given, task = options.given(), options.task
    generation, variables = options.given(RowGenerationKeywords.__annotations__), ToolKeywords.__annotations__.keys()
    scopes = {
        'task="generate"': (generation, task == "generate"),
        'task="embed"': (["prompt_name"], task == "embed"),
        "the chat template": (["system", *variables], task != "embed" and options.chat is not False),
        "generating and classifying": (["chat"] * bool(options.chat), task != "embed"),
        "sampling, with a temperature above 0": ([*TRUNCATION, *["n"] * (options.n > 1)], options.temperature),
    }
    for scope, (names, applies) in scopes.items():
        for name in () if applies else given.keys() & names:
            raise ModelingError(f"{name} applies only to {scope}.")
    take_template_variables(generation)
    _ = CompletionOptions(**generation).sampling
    defaults, ignored = BatchOptions(), (*_CHANGE_NO_ROW, *CONSTRAINTS)
    changed = {name: value for name, value in given.items() if name not in ignored and value != getattr(defaults, name)}
    return changed | {name: checked_grammar(given) for name in options.given(CONSTRAINTS)}


class _Job:
    """Pairs each row with its result."""

    def __init__(self, inputs: Inputs, file: OutputFile, reserved: set[str]) -> None:
        self._inputs, self._file, self._reserved = inputs, file, reserved
        self._starts: dict[int, str] = {}
        """The start of the line of each row that is being computed."""
        self._renamed: set[str] = set()
        self.rows_read = self.stored = 0

    @property
    def unfinished(self) -> int:
        return len(self._starts)

    def skip_written(self, windows: Iterator[Window]) -> Iterable[Window]:
        """The windows from the first row on that the file lacks."""
        for window in windows:
            for count, row in enumerate(window.rows):
                if not self._file.skip(self._inputs.origin, row.place, self._line_start(row.written)):
                    return chain([window._replace(start=window.start + count, rows=window.rows[count:])], windows)
        if self._inputs.error:
            raise self._inputs.error
        return ()

    def pieces(self, windows: Iterable[Window]) -> Iterator[Piece]:
        """The rows that need the model. Each piece is little work, and may be empty."""
        for window in windows:
            yield ()
            starts = [self._line_start(row.written) for row in window.rows]
            stored = self._file.finished(window.start, starts)
            self.stored += len(stored)
            for rows in batched(enumerate(zip(window.rows, starts, strict=True), window.start), CALL_ROWS):
                piece, errors = [], {}
                for index, (row, start) in rows:
                    if index not in stored:
                        self._starts[index] = start
                        try:
                            piece.append((index, self._inputs.example(window, row)))
                        except ModelingError as error:
                            errors[index] = {"error": str(error)}
                self.rows_read = rows[-1][0] + 1
                self.finish(errors)
                yield piece

    def finish(self, results: Results) -> None:
        if results:
            self._file.add({index: (self._starts.pop(index), line_end(result)) for index, result in results.items()})

    def notes(self) -> list[str]:
        file, notes = self._file, self._inputs.notes
        notes += [f"The data's own column {name} is written as data_{name}." for name in sorted(self._renamed)]
        if file.cut_off:
            notes.append(f"{file.cut_off:,} of {file.rows:,} rows were cut off by max_new_tokens or the context's end.")
        if file.errors:
            notes.append(f"{file.errors:,} of {file.rows:,} rows have an error. The first is {file.first_error}")
        return notes

    def _line_start(self, columns: Mapping[str, Any]) -> str:
        self._renamed |= self._reserved.intersection(columns)
        return line_start(columns, self._reserved)
