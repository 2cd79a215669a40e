"""Runs a task on replicas. They only compute records: the store, scorers and judges stay in the user's process."""

import asyncio
import math
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from tqdm.auto import tqdm

from modeling.api.language_model import LanguageModel, internals
from modeling.errors import ModelingError
from modeling.evaluation.metrics.metric import Record
from modeling.evaluation.runner import WINDOW, LocalModel, _lacks, _Run, _shown
from modeling.evaluation.splitting import share_out
from modeling.evaluation.spool import spooled
from modeling.evaluation.store import NOT_STORED, Store, StoredRun
from modeling.evaluation.tasks.task import Task
from modeling.options.loading import LoadOptions
from modeling.parallel.process_group import ALONE
from modeling.replicas.cluster import import_ray
from modeling.replicas.pool import Replicas

T = TypeVar("T")
PIECE = 512
"""The most examples in a piece. They are stored when it ends."""
_PIECES_IN_FLIGHT = 2
"""So that a replica has other requests while the last of a piece finish."""
_FIRST_EXAMPLES = 64
"""Enough for every function that only tries a model."""


class _Replica:
    """`base` is what a replica keeps from model to model, such as a sweep's `SharedModel`."""

    def __init__(self, make_base: Callable[[], Any]) -> None:
        self._base, self._key = make_base(), ""

    def model(self, key: str, load: bytes) -> LocalModel:
        """`load` stays pickled unless it is needed, since a tokenizer in it takes long to unpickle."""
        if key != self._key:
            self._key = ""
            self._model, self._key = pickle.loads(load)(self._base), key
        return self._model


class ReplicaPool:
    """Starts nothing until a result is missing."""

    def __init__(self, count: int, options: LoadOptions, make_base: Callable[[], Any]) -> None:
        self.options, self._stack = options, ExitStack()
        self._unstarted = Replicas(count, options, partial(_Replica, make_base))

    @cached_property
    def replicas(self) -> Replicas[_Replica]:
        return self._stack.enter_context(self._unstarted)

    def close(self) -> None:
        self._stack.close()


class _PieceStore(Store):
    """Holds the records of one piece in memory."""

    def __init__(self, records: Mapping[bytes, Record]) -> None:
        super().__init__(None)
        self.path, self.records = Path(), dict(records)  # The runner asks only a store that has a path.

    def get(self, run: str, examples: Iterable[bytes]) -> dict[bytes, Record]:
        return {key: self.records[key] for key in examples if key in self.records}

    def put(self, records: Iterable[tuple[str, bytes, Record]]) -> None:
        self.records |= {key: record for _, key, record in records}


class _Piece(NamedTuple):
    task: Task
    records: dict[bytes, Record]
    """Those that lack only their drift."""


def _check(model: LocalModel, piece: _Piece) -> list[str]:
    with internals(model.lm).hold() as locked:
        return _Run(model.lm, locked, piece.task, NOT_STORED, None).check()


def _compute(model: LocalModel, piece: _Piece) -> dict[bytes, Record]:
    store = _PieceStore(piece.records)
    with internals(model.lm).hold() as locked, tqdm(disable=True) as bar:
        run = _Run(model.lm, locked, piece.task, StoredRun(store, ""), model.reference)
        run.records(range(len(piece.task.examples)), bar)
    return store.records


class ReplicatedModel:
    """As `LocalModel`, for the model that `load` makes on each replica from what the replica keeps."""

    all_ranks = ALONE

    def __init__(self, pool: ReplicaPool, load: Callable[[Any], LocalModel]) -> None:
        self._pool, self.options = pool, pool.options
        self._model = partial(_Replica.model, key=uuid.uuid4().hex, load=import_ray().cloudpickle.dumps(load))

    @property
    def notes(self) -> Sequence[str]:
        return self._description[2]

    def hold(self) -> AbstractContextManager[object]:
        return nullcontext()

    def call(self, function: Callable[[LanguageModel, Task], T], task: Task, with_scorer: bool = False) -> T:
        """`function` on one replica, with the task's first examples."""
        model, first = self._model, task.portable(range(min(len(task.examples), _FIRST_EXAMPLES)), with_scorer)
        try:
            pickled = import_ray().cloudpickle.dumps(first)
        except Exception as error:  # A user's function may refer to any object.
            raise ModelingError(
                f"To find the prompt format, the scorer is sent to a replica, but it cannot be pickled ({error}). "
                "Name the format with chat= (--chat or --no-chat)."
            ) from error
        return self._pool.replicas.call(lambda replica: function(model(replica).lm, pickle.loads(pickled)))

    def run(self, task: Task, label: str | None, stored: StoredRun) -> tuple[Sequence[Record], list[str]]:
        """As `run_task`. Every example is checked before any is computed."""
        model, replicas, (drift_key, on_accelerator, _) = self._model, self._pool.replicas, self._description
        size, notes = min(task.batch_sizes[on_accelerator], PIECE), dict.fromkeys(stored.notes)
        windows = self._windows(task)

        def on_pieces(function: Callable[[LocalModel, _Piece], T], window: range, known: Any) -> Iterator[T]:
            pieces = self._pieces(task, window, known, drift_key, size)
            return replicas.map(
                lambda replica, piece: asyncio.to_thread(function, model(replica), piece), pieces, _PIECES_IN_FLIGHT
            )

        def records(window: range, bar: tqdm) -> Iterator[Record]:
            known = stored.get(list(map(task.key, window)))
            bar.update(sum(not _lacks(record, drift_key) for record in known.values()))
            for computed in on_pieces(_compute, window, known):
                stored.put(computed)
                known |= computed
                bar.update(len(computed))
            return (_shown(task, task.examples[index], known[task.key(index)], drift_key) for index in window)

        for window in windows:
            for of_piece in on_pieces(_check, window, stored.get(list(map(task.key, window)))):
                notes |= dict.fromkeys(of_piece)
        stored.add_notes(notes)
        with tqdm(total=len(task.examples), desc=label, unit="example", leave=False, disable=label is None) as bar:
            return spooled(record for window in windows for record in records(window, bar)), list(notes)

    @cached_property
    def _description(self) -> tuple[str | None, bool, Sequence[str]]:
        """The key of the drift that is measured, whether the model is on an accelerator, and its notes."""
        model = self._model

        def describe(replica: _Replica) -> tuple[str | None, bool, Sequence[str]]:
            lm, reference, notes = model(replica)
            return reference.key if reference else None, lm.device.type != "cpu", notes

        return self._pool.replicas.call(describe)

    def _windows(self, task: Task) -> list[range]:
        indices, size = range(len(task.examples)), WINDOW * self._pool.replicas.count
        return [indices[start : start + size] for start in indices[::size]]

    def _pieces(
        self, task: Task, window: range, known: Mapping[bytes, Record], drift_key: str | None, size: int
    ) -> Iterator[_Piece]:
        """The examples that are left to do. Those that start alike stay together, for the prefix cache."""
        left = [index for index in window if _lacks(known.get(task.key(index)), drift_key)]
        part = task.portable(left)
        count = max(math.ceil(len(left) / size), _PIECES_IN_FLIGHT * self._pool.replicas.count)
        for share in filter(None, share_out(part.examples, count)):
            keys = map(part.key, share)
            yield _Piece(part.subset(share), {key: known[key] for key in keys if key in known})
