"""The engine of a tensor-parallel rank: every rank schedules the same steps, and takes the first rank's tokens."""

import zlib
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from torch import Tensor

from modeling.engine.engine import Engine
from modeling.engine.request import Job
from modeling.engine.runner.model_runner import Launched, ModelRunner
from modeling.engine.scheduling.running_batch import RunningBatch
from modeling.engine.step import StepPlan
from modeling.errors import ModelingError


def _digest(job: Job) -> int:
    """A checksum of all that decides what a job computes. Seeds do not, since only the first rank's are used."""
    digest = 0
    for request in job.requests:
        settings = (
            request.max_new_tokens,
            request.adapter,
            request.sampling,
            tuple(request.eos),
            not (job.on_logits or request.constraint),
            request.images and request.images.content,
        )
        digest = zlib.crc32(
            request.tokens.tobytes() + request.output_positions.tobytes() + repr(settings).encode(), digest
        )
    return digest


class TensorParallelRunner(ModelRunner):
    jobs = 0
    """A digest of the jobs that are running."""

    def run(self, plan: StepPlan, running: RunningBatch, all_hidden_states: bool = False) -> list[Launched]:
        """Ranks with different tokens of the same count would sum their outputs without noticing, so they compare."""
        digest = zlib.crc32(
            np.concatenate([plan.rows, plan.num_computed, plan.query_lens, plan.sample_indices]).tobytes()
        )
        eager = bool(self.capture) and self.model.has_user_hooks()
        views = self.ranks.exchange("a step", self.jobs, digest, all_hidden_states, eager)
        if differing := [rank for rank, view in enumerate(views) if view != views[0]]:
            raise ModelingError(
                f"Ranks 0 and {differing[0]} were given different work. With tensor_parallel, every rank must make the "
                "same calls with the same arguments and hooks, in the same order."
            )
        try:
            return super().run(plan, running, all_hidden_states)
        except BaseException as error:
            if not isinstance(error, ModelingError):  # Those come on all ranks alike.
                self.ranks.leave()
            raise

    def agree_on(self, *tensors: Tensor) -> None:
        """Broadcast the first rank's values: GPUs may round differently, and processes have seeds of their own."""
        for tensor in tensors:
            self.ranks.broadcast(tensor)


class TensorParallelEngine(Engine):
    runner: TensorParallelRunner
    ranks_step_alike = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._digests: dict[Job, int] = {}

    def submit(self, job: Job) -> None:
        self._digests[job] = _digest(job)
        super().submit(job)

    def withdraw(self, job: Job) -> None:
        self._digests.pop(job, None)
        super().withdraw(job)

    def fail_together(self, label: str) -> AbstractContextManager[None]:
        return self.world.model.fail_together(label)

    def _advance(self) -> None:
        self.runner.jobs = sum(self._digests.get(job, 0) for job in self._jobs)
        super()._advance()
