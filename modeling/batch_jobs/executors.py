"""Where a batch job's rows are computed: by a model in this process, or by replicas."""

import asyncio
import os
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from typing import Any

from modeling.api.language_model import Internals, LanguageModel
from modeling.api.load import load_pretrained
from modeling.batch_jobs.worker import Outcome, Piece, Results, Worker, results_of
from modeling.errors import ModelingError
from modeling.evaluation.splitting import share_out
from modeling.evaluation.spool import batched
from modeling.options.loading import LoadOptions
from modeling.replicas.pool import Replicas

_PIECES_IN_FLIGHT = 8
"""On each replica. Together they are twice the requests that it runs at once, so it never waits for the next."""


class InProcess:
    def __init__(self, lm: LanguageModel, options: Any, stack: ExitStack) -> None:
        stack.enter_context(Internals(lm).hold())
        worker = Worker(lm, options)
        self.model_key, self.run = worker.key(), worker.run


class OnReplicas:
    def __init__(self, model: Any, load_options: LoadOptions, count: int, options: Any, stack: ExitStack) -> None:
        load = partial(_Replica, model, load_options, options)
        self._replicas = stack.enter_context(Replicas(count, load_options, load))
        self.model_key, self._piece_rows = self._replicas.call(_Replica.describe)

    def run(self, pieces: Iterator[Piece]) -> Generator[Results, None, None]:
        work = partial(_Replica.run, model_key=self.model_key)
        return self._replicas.map(work, self._by_prefix(pieces), _PIECES_IN_FLIGHT)

    def _by_prefix(self, pieces: Iterator[Piece]) -> Iterator[Piece]:
        """Rows that start alike go to one replica together, for its prefix cache."""
        count = _PIECES_IN_FLIGHT * self._replicas.count
        for rows in batched(chain.from_iterable(pieces), self._piece_rows * count):
            shares = share_out([example for _, example in rows], min(count, len(rows)))
            yield from ([rows[idx] for idx in share] for share in sorted(filter(None, shares), key=min))


class _Replica:
    def __init__(self, model: Any, load_options: LoadOptions, options: Any) -> None:
        lm = load_pretrained(model, load_options)
        self._model, self._worker = Internals(lm), Worker(lm, options)
        self._key = self._worker.key()

    def describe(self) -> tuple[str, int]:
        """The model's key, and how many rows a piece should have."""
        return self._key, max(2 * self._model.engine.layout.requests // _PIECES_IN_FLIGHT, 1)

    async def run(self, piece: Piece, model_key: str) -> Results:
        if model_key != self._key:
            raise ModelingError("The replicas loaded different models. Were its files changed, or do nodes differ?")
        calls, outcomes, results = self._model.async_calls, asyncio.Queue[Outcome](), Results()
        self._worker.start(piece, calls.start, calls.to_loop(outcomes.put_nowait))
        while len(results) < len(piece):
            results |= results_of(await outcomes.get())
        return results


@contextmanager
def executor(
    model: LanguageModel | str | os.PathLike[str], load_options: LoadOptions, replicas: int | None, options: Any
) -> Iterator[InProcess | OnReplicas]:
    if load_options.processes > 1:
        raise ModelingError("A batch job does not run under torchrun. For several GPUs, use replicas= (--replicas).")
    with ExitStack() as stack:
        if isinstance(model, LanguageModel):
            yield InProcess(model, options, stack)
        elif replicas:
            yield OnReplicas(model, load_options, replicas, options, stack)
        else:
            yield InProcess(stack.enter_context(load_pretrained(model, load_options)), options, stack)
