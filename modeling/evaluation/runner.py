"""Runs a task on a model. It computes only the records that are not stored, and stores each when it is finished."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from typing import NamedTuple, TypeVar

from tqdm.auto import tqdm

from modeling.api.language_model import LanguageModel, LockedModel, internals
from modeling.collector import fewer_collections
from modeling.errors import ModelingError
from modeling.evaluation.data.examples import Example
from modeling.evaluation.data.images import images_of
from modeling.evaluation.metrics.metric import Record
from modeling.evaluation.splitting import share_out
from modeling.evaluation.spool import spooled
from modeling.evaluation.store import NOT_STORED, StoredRun, digest
from modeling.evaluation.tasks.drift import LoadedModel, drift
from modeling.evaluation.tasks.encoding import Encoder
from modeling.evaluation.tasks.prompt_format import prefers_chat
from modeling.evaluation.tasks.task import Encoded, Task
from modeling.options.loading import LoadOptions
from modeling.parallel.process_group import Ranks

T = TypeVar("T")
WINDOW = 8192
"""The most examples that are in memory at a time."""
_BATCH_ON_SEVERAL_COPIES = 512
"""Only the first rank stores records, so those of the other copies are in flight until their batch ends."""


class Reference(NamedTuple):
    """The model that drift is measured from, with the key under which a record keeps that drift."""

    key: str
    model: LoadedModel


class LocalModel(NamedTuple):
    """A loaded model, with the one that its drift is measured from. `ReplicatedModel` has the same methods."""

    lm: LanguageModel
    reference: Reference | None = None
    notes: Sequence[str] = ()
    """On the loading."""

    @property
    def options(self) -> LoadOptions:
        return internals(self.lm).adapters.options

    @property
    def all_ranks(self) -> Ranks:
        return internals(self.lm).engine.world.all_ranks

    def hold(self) -> AbstractContextManager[object]:
        return internals(self.lm).hold()

    def call(self, function: Callable[[LanguageModel, Task], T], task: Task, with_scorer: bool = False) -> T:
        return function(self.lm, task)

    def run(self, task: Task, label: str | None, stored: StoredRun) -> tuple[Sequence[Record], list[str]]:
        return run_task(self.lm, task, label, stored, self.reference)


def load_stored(
    task: Task, stored: StoredRun, all_ranks: Ranks, drift_key: str | None = None
) -> Sequence[Record] | None:
    """The task's records, if all of them are stored, each with its drift under `drift_key` if one is given."""

    def records() -> Iterator[Record]:
        for window in _windows(task):
            known = _stored_records(task, window, stored, all_ranks)
            if any(_lacks(known.get(index), drift_key) for index in window):
                return
            yield from (_shown(task, task.examples[index], known[index], drift_key) for index in window)

    loaded = spooled(records())
    return loaded if len(loaded) == len(task.examples) else None


def stored_indices(task: Task, stored: StoredRun, all_ranks: Ranks) -> list[int]:
    return [index for window in _windows(task) for index in sorted(_stored_records(task, window, stored, all_ranks))]


def trained_in_chat(lm: LanguageModel, task: Task) -> bool | None:
    """Whether `lm` was trained to get such examples through its chat template. None if it does not show."""
    engine = internals(lm).engine
    with internals(lm).hold() as locked:
        _Run(lm, locked, task, NOT_STORED, None).check()
        with engine.world.all_ranks.fail_together("evaluate"):
            try:
                chat = prefers_chat(lm, locked, task)
            finally:
                engine.barrier("evaluate")
    return engine.world.all_ranks.gather("evaluate", chat)[0]


def run_task(
    lm: LanguageModel,
    task: Task,
    label: str | None,
    stored: StoredRun = NOT_STORED,
    reference: Reference | None = None,
) -> tuple[Sequence[Record], list[str]]:
    """The records before any scorer has seen them, and notes on how the model read the examples.

    With a `label` there is a progress bar. Several ranks share out the examples, and each gets all the records.
    """
    quiet = label is None or internals(lm).engine.world.all_ranks.rank > 0
    with internals(lm).hold() as locked, fewer_collections():
        run = _Run(lm, locked, task, stored, reference)
        notes = run.check()
        with tqdm(total=len(task.examples), desc=label, unit="example", leave=False, disable=quiet) as bar:
            return spooled(record for window in _windows(task) for record in run.records(window, bar)), notes


def _windows(task: Task) -> Iterator[range]:
    return (range(len(task.examples))[start : start + WINDOW] for start in range(0, len(task.examples), WINDOW))


def _stored_records(task: Task, window: range, stored: StoredRun, all_ranks: Ranks) -> dict[int, Record]:
    """What the first rank's store has, by index."""
    indices = {task.key(index): index for index in window} if stored.store.path else {}
    return all_ranks.gather("evaluate", {indices[key]: record for key, record in stored.get(list(indices)).items()})[0]


def _lacks(stored: Record | None, drift_key: str | None) -> bool:
    return stored is None or (drift_key is not None and drift_key not in stored.get("drift", ()))


def _shown(task: Task, example: Example, stored: Record, drift_key: str | None) -> Record:
    """A stored record as users get it."""
    record = task.record(example, {name: value for name, value in stored.items() if name != "drift"})
    images = {"images": [picture.name for picture in images_of(example)]} if task.has_images else {}
    kl = stored["drift"][drift_key] if drift_key else {}
    return {"place": example.place, **record, **kl, **images, **task.row_fields(example)}


class _Run:
    def __init__(
        self, lm: LanguageModel, locked: LockedModel, task: Task, stored: StoredRun, reference: Reference | None
    ) -> None:
        self._locked, self._task, self._stored, self._reference = locked, task, stored, reference
        self._drift_key = reference.key if reference else None
        self._engine = internals(lm).engine
        self._all_ranks = all_ranks = self._engine.world.all_ranks
        self._copy, self._copies = self._engine.world.dp_rank_and_size
        if all_ranks.size > 1 and len(set(all_ranks.gather("evaluate", digest(task.settings, task.data_key)))) > 1:
            raise ModelingError(f"The ranks read different examples or options for {task.origin}. All need the same.")
        with all_ranks.fail_together("evaluate"):
            self._encoder = Encoder(task, lm, locked)
        self._checked: dict[int, Encoded] = {}
        """What `check` encoded of the first window that has work."""

    def check(self) -> list[str]:
        """Encode every example that is left to do, so that none is refused after work has begun. Returns notes."""
        for window in _windows(self._task):
            examples, _, shares = self._work(window)
            with self._all_ranks.fail_together("evaluate"):
                encoded = list(self._encoder.encode((index, examples[index]) for index in shares[self._copy]))
            self._checked = self._checked or {item.index: item for item in encoded}
        of_ranks = self._all_ranks.gather("evaluate", [*self._stored.notes, *self._encoder.notes])
        notes = list(dict.fromkeys(note for of_rank in of_ranks for note in of_rank))
        self._stored.add_notes(notes)
        return notes

    def records(self, window: range, bar: tqdm) -> Iterator[Record]:
        examples, records, shares = self._work(window)
        bar.update(len(window) - sum(map(len, shares)))
        size = self._task.batch_sizes[self._engine.device.type != "cpu"]
        size = min(size, _BATCH_ON_SEVERAL_COPIES) if self._copies > 1 else size
        for start in range(0, max(map(len, shares)), size):
            indices = shares[self._copy][start : start + size]
            with self._all_ranks.fail_together("evaluate"):
                try:
                    computed = self._compute(self._encoded(indices, examples), records, bar)
                finally:
                    self._engine.barrier("evaluate")
                self._check_unchanged(indices)
            for of_rank in self._all_ranks.gather("evaluate", computed):
                if of_others := {index: record for index, record in of_rank.items() if index not in computed}:
                    computed |= of_others
                    self._keep(of_others, records)
                    bar.update(len(of_others))
        return (_shown(self._task, examples[index], records[index], self._drift_key) for index in window)

    def _work(self, window: range) -> tuple[dict[int, Example], dict[int, Record], list[list[int]]]:
        """A window's examples, its stored records, and the indices that each copy of the model has left to do."""
        examples = dict(zip(window, self._task.examples[window.start : window.stop], strict=True))
        records = _stored_records(self._task, window, self._stored, self._all_ranks)
        left = [index for index in window if _lacks(records.get(index), self._drift_key)]
        shares = share_out([examples[index] for index in left], self._copies)
        return examples, records, [[left[idx] for idx in share] for share in shares]

    def _encoded(self, indices: Sequence[int], examples: Mapping[int, Example]) -> list[Encoded]:
        unchecked = ((index, examples[index]) for index in indices if index not in self._checked)
        self._checked |= {item.index: item for item in self._encoder.encode(unchecked)}
        return [self._checked.pop(index) for index in indices]

    def _compute(self, batch: Sequence[Encoded], records: dict[int, Record], bar: tqdm) -> dict[int, Record]:
        task = self._task
        missing = [item for item in batch if item.index not in records or not task.has_spans(records[item.index])]
        bar.update(len(batch) - len(missing))
        if missing:
            with closing(task.run(self._encoder, missing)) as steps:  # type: ignore[type-var]
                for finished in steps:
                    self._keep(finished, records)
                    bar.update(len(finished))
        if self._reference and batch:
            prompts, spans = self._locked.prompts, [task.spans(item, records[item.index]) for item in batch]
            drifts = drift(LoadedModel(self._engine, prompts.adapter), self._reference.model, spans, prompts.images)
            with_drift: dict[int, Record] = {}
            for item, kl in zip(batch, drifts, strict=True):
                record = records[item.index]
                with_drift[item.index] = {**record, "drift": {**record.get("drift", {}), self._drift_key: kl}}
            self._keep(with_drift, records)
        return {item.index: records[item.index] for item in batch}

    def _keep(self, finished: Mapping[int, Record], records: dict[int, Record]) -> None:
        records |= finished
        self._stored.put({self._task.key(index): record for index, record in finished.items()})

    def _check_unchanged(self, indices: Sequence[int]) -> None:
        try:
            self._locked.check_unchanged()
        except ModelingError:
            self._stored.discard([self._task.key(index) for index in indices])
            raise
