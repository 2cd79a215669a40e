"""What a call of the API is, and how one is run to its end."""

from collections.abc import Generator
from typing import TypeAlias, TypeVar

from tqdm.auto import tqdm

from modeling.api.text.prompts import Texts
from modeling.collector import fewer_collections
from modeling.engine.engine import Engine
from modeling.engine.request import Job

T = TypeVar("T")
Call: TypeAlias = Generator[Job | Texts, None, T]
"""The host's work for one call of the API. It yields each job, and is resumed when that has finished."""


class Progress:
    """A bar of a job's finished requests."""

    def __init__(self, job: Job) -> None:
        self._job, self._bar = job, tqdm(total=len(job.requests), unit="request", miniters=0)

    def update(self) -> None:
        self._bar.update(len(self._job.requests) - self._job.unfinished - self._bar.n)

    def close(self) -> None:
        self.update()
        self._bar.close()


@fewer_collections()
def run(engine: Engine, call: Call[T], progress: bool = False) -> T:
    """The result of `call`."""
    while True:
        try:
            job = next(call)
        except StopIteration as end:
            return end.value
        if isinstance(job, Job) and progress:
            _run_with_progress(engine, job)
        elif isinstance(job, Job):
            engine.run(job)


def _run_with_progress(engine: Engine, job: Job) -> None:
    bar, steps = Progress(job), engine.steps(job)
    try:
        for _ in steps:
            bar.update()
    finally:
        steps.close()
        bar.close()
