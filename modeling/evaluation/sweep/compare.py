"""`compare`: any models side by side, each with its own load options."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias, Unpack

from modeling.errors import ModelingError
from modeling.evaluation.data.rows import Data
from modeling.evaluation.identity import CACHE_OPTIONS, cache_key, load_key
from modeling.evaluation.store import StoredRun, digest
from modeling.evaluation.sweep.checkpoints import Checkpoint
from modeling.evaluation.sweep.performance import measure
from modeling.evaluation.sweep.results import TaskResults, Workspace
from modeling.evaluation.sweep.session import Session, pick, refuse_unknown
from modeling.evaluation.sweep.tokenizers import RunTokenizers
from modeling.evaluation.tables import option_text
from modeling.evaluation.tasks.task import Task
from modeling.interrupts import interruptible
from modeling.loading.model_config import ModelConfig
from modeling.loading.plan import plan_load
from modeling.loading.tokenizers.tokenizer import has_tokenizer
from modeling.loading.weight_files import is_adapter
from modeling.lora.base import Base, find_base, model_or_adapter, real_path
from modeling.options.evaluation import CompareKeywords
from modeling.options.loading import PARALLEL, LoadKeywords, LoadOptions
from modeling.parallel.process_group import ALONE

Model: TypeAlias = str | os.PathLike[str] | Mapping[str, Any]


@interruptible
def compare(
    models: Sequence[Model] | Mapping[str, Model],
    data: Data | Sequence[os.PathLike[str]] | Mapping[str, Data],
    *,
    progress: bool = True,
    **options: Unpack[CompareKeywords],
) -> Any:
    """A `Sweep` over any models, each against the first: quality, drift, memory and speed. For several data, `Sweeps`.

    `models` is a list, or a dict by name, of paths or of {"model": path, **load_options}. These override the load
    options that are given for all.
    """
    refuse_unknown(options, CompareKeywords)
    rows = _rows(_by_name(models), pick(options, LoadKeywords), loads_here=not options.get("replicas"))
    session = Session(data, options, Path("comparison"), drift=True, progress=progress)
    subject = [digest(real_path(row.source), _options_key(row)) for row in rows]
    return session.run(rows, lambda workspace, _, task: ModelResults(workspace, task), subject)


def _by_name(models: Any) -> dict[str, dict[str, Any]]:
    """Each as {"model": path, **load_options}. In a list it goes by its `name`, or by its path and its options."""
    if not isinstance(models, list | tuple | Mapping) or len(models) < 2:
        raise ModelingError(f"compare takes a list or a dict of two or more models, not {models!r:.80}.")
    given = models.values() if isinstance(models, Mapping) else models
    specs = [dict(model) if isinstance(model, Mapping) else {"model": model} for model in given]
    for number, spec in enumerate(specs, 1):
        if not isinstance(spec.get("model"), str | os.PathLike):
            raise ModelingError(f'Model {number} must be a path or a hub id, or a dict with one under "model".')
    if isinstance(models, Mapping):
        return dict(zip(map(str, models), specs, strict=True))
    paths = {os.fspath(spec["model"]): Path(spec["model"]).name for spec in specs}
    short = paths if len(set(filter(None, paths.values()))) == len(paths) else {path: path for path in paths}
    named: dict[str, dict[str, Any]] = {}
    for number, spec in enumerate(specs, 1):
        shown = (f"{key}={option_text(value)}" for key, value in spec.items() if key not in ("model", "token"))
        name = str(spec.pop("name")) if "name" in spec else " ".join([short[os.fspath(spec["model"])], *shown])
        named[f"{name} #{number}" if name in named else name] = spec
    return named


def _rows(specs: Mapping[str, Mapping[str, Any]], shared: Mapping[str, Any], loads_here: bool) -> list[Checkpoint]:
    """Every model is found before the first is loaded. Those with the same base and options share one loaded model."""
    rows: list[Checkpoint] = []
    for name, spec in specs.items():
        own = {key: value for key, value in spec.items() if key != "model"}
        try:
            for option in own.keys() & set(PARALLEL):
                raise ModelingError(f"{option} holds for all models, so it cannot be given for one.")
            options = LoadOptions(**{**shared, **own})
            source = model_or_adapter(spec["model"], options.replace(base=own.get("base")))
            base = find_base(source, options) if is_adapter(source) else Base(source)
            config = ModelConfig.of_checkpoint(base.weights)
            if loads_here and options.processes == 1:
                plan_load(config, base.options(options), ALONE)
        except ModelingError as error:
            raise ModelingError(f"{name}: {error}") from error
        alike = (row.base for row in rows if row.options == options and base.equals(row.base))
        base = next((other for other in alike if other and other[2:] == base[2:]), base)
        rows.append(Checkpoint(name, len(rows), source, is_adapter(source), base, options=options))
    if shared.get("base") is not None and not any(row.is_adapter for row in rows):
        raise ModelingError("base= is for adapters, and none of the models is one.")
    return rows


def _options_key(row: Checkpoint) -> list[Any]:
    """Options that should change no result count too, since a comparison may be made to see that."""
    assert row.options
    ignored = (*row.options.hub, *CACHE_OPTIONS, *PARALLEL)
    return [load_key(row.options), {name: value for name, value in row.options.given().items() if name not in ignored}]


class ModelResults(TaskResults):
    """Each model has its own tokenizer, and is asked in the prompt format that it was trained in."""

    row_kind = "model"

    def __init__(self, workspace: Workspace, task: Task) -> None:
        super().__init__(workspace, task)
        self.subject = ", ".join(row.name for row in workspace.rows)
        self._chat: dict[str, bool] = {}
        self._tokenizers_by_row: dict[tuple[str, bool], RunTokenizers] = {}

    def names(self) -> list[str]:
        if len(self.results) < 2 or self.workspace.rows[0].name in self.failures:
            raise ModelingError("{} could not be evaluated. {}".format(*next(iter(self.failures.items()))))
        return list(self.results)

    def describe(self) -> str:
        return self.task.with_chat(self.prompt_format == "chat").describe()

    @property
    def prompt_format(self) -> str:
        formats = {"chat" if self._chat[name] else "raw" for name in self.results}
        return formats.pop() if len(formats) == 1 else "mixed"

    def finish(self) -> None:
        for name in self.results if self.prompt_format == "mixed" else ():
            how = "through its chat template" if self._chat[name] else "as raw text"
            self.note(name, [f"It was asked {how}, in which it answers best. --chat or --no-chat asks all alike."])

    def _evaluate(self, row: Checkpoint, task: Task, label: str | None) -> StoredRun:
        if task.detects_chat:  # A model that shows no preference is asked as the first was.
            chat = self._detect_chat(row, task)
            task = task.with_chat(next(iter(self._chat.values()), False) if chat is None else chat)
        self._chat[row.name] = task.chat
        stored = super()._evaluate(row, task, label)
        self._measure(row, task, measure, digest(stored.key, stored.cache_options, task.data_key))
        return stored

    def _tokenizers(self, row: Checkpoint, chat: bool) -> RunTokenizers:
        """Where the task needs a chat template, a model without one borrows another's."""
        assert row.base
        lenders = [other.source for other in self.workspace.rows] if self.task.chat else []
        own = [row.source, *row.base.folders]
        folders = own + lenders * any(map(has_tokenizer, own))
        return self._tokenizers_by_row.setdefault((row.name, chat), RunTokenizers(row.base, folders, chat))

    def _model_key(self, row: Checkpoint, task: Task, chat: bool) -> list[Any]:
        return ["compare", real_path(row.source), _options_key(row), self._fingerprints(row, task, chat)]

    def _stored_run(self, row: Checkpoint, task: Task) -> StoredRun:
        assert row.options
        key = digest(self._model_key(row, task, task.chat), task.settings)
        return StoredRun(self.workspace.store, key, cache_key(row.options))
