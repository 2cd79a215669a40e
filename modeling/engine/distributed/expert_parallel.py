"""The engine of an expert-parallel rank: its requests are its own, but all ranks pass through the model at once."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from modeling.attention import Capture, ForwardBatch
from modeling.engine.engine import Engine
from modeling.engine.request import Job
from modeling.engine.runner.cuda_graphs import GraphKey, GraphShape, decode_shape
from modeling.engine.runner.model_runner import ForwardOutput, ModelRunner
from modeling.engine.runner.step_inputs import StepInputs
from modeling.engine.scheduling.running_batch import RunningBatch
from modeling.engine.step import ForwardMode, StepPlan
from modeling.errors import ModelingError

WORKING, FINISHED = -1, -2
"""What a rank is doing. Any other state is the digest of what it is waiting to do with the others."""

_ZERO = np.zeros(1, np.int64)
IDLE = StepPlan(_ZERO, _ZERO, _ZERO, _ZERO + 1, 1, _ZERO[:0])
"""One token on the padding row."""


class ExpertParallelRunner(ModelRunner):
    _counts: tuple[int, ...]
    _decoding: tuple[bool, ...]
    _capturable: bool

    def run_idle_steps(self, running: RunningBatch, label: str | None) -> None:
        """Lend this rank's experts until no rank has work; with a `label`, until all ranks have come for that."""
        state = FINISHED if label is None else zlib.crc32(label.encode())
        while True:
            states = self._exchange_state(state, IDLE, False)
            if WORKING in states:
                self._forward_with_all_ranks(IDLE, running, False)
            elif label is None or states == {state}:
                return
            elif FINISHED not in states:
                raise ModelingError(
                    f"Rank {self.ranks.rank} is at {label}, which all ranks must reach, but one is not."
                )

    def _forward(self, plan: StepPlan, running: RunningBatch, all_hidden_states: bool) -> ForwardOutput:
        self._exchange_state(WORKING, plan, all_hidden_states)
        return self._forward_with_all_ranks(plan, running, all_hidden_states)

    def _exchange_state(self, state: int, plan: StepPlan, all_hidden_states: bool) -> set[int]:
        capturable = self.capture >= Capture.DECODE and not all_hidden_states
        views = self.ranks.exchange(
            "a step", state, int(plan.query_lens.sum()), plan.mode is ForwardMode.DECODE, capturable
        )
        states, self._counts, decoding, capturables = zip(*views, strict=True)
        self._decoding, self._capturable = tuple(map(bool, decoding)), all(capturables)
        return set(states)

    def _forward_with_all_ranks(self, plan: StepPlan, running: RunningBatch, all_hidden_states: bool) -> ForwardOutput:
        try:
            return super()._forward(plan, running, all_hidden_states)
        except BaseException:
            self.ranks.leave()
            raise

    def _graph_shape(self, plan: StepPlan, all_hidden_states: bool) -> GraphShape | None:
        """The shape follows from what all ranks have announced, so that all capture or replay together."""
        return decode_shape(max(self._counts)) if self._capturable and all(self._decoding) else None

    def _graph_key(self, key: GraphKey) -> tuple[GraphKey, bool]:
        """A collective is captured by all its ranks or by none, so if one lacks its graph, all make theirs anew."""
        return key, not all(has for (has,) in self.ranks.exchange("a graph", key in self.graphs))

    def _batch(self, plan: StepPlan, running: RunningBatch, inputs: StepInputs[Tensor], static: bool) -> ForwardBatch:
        batch = super()._batch(plan, running, inputs, static)
        counts = (len(plan.rows),) * self.ranks.size if static else self._counts
        return replace(batch, dp_token_counts=counts, dp_is_decode=self._decoding, only_last_read=False)


class ExpertParallelEngine(Engine):
    """A call returns once no rank has work, so the script may go on to collectives of its own."""

    runner: ExpertParallelRunner

    def withdraw(self, job: Job) -> None:
        try:
            super().withdraw(job)
        finally:
            if not (self._closed or self.world.model.lost or self._lock.reentered):
                with self.exclusive():
                    if not (self._jobs or self._submitted):
                        self._run_idle_steps(None)

    @contextmanager
    def fail_together(self, label: str) -> Iterator[None]:
        self._run_idle_steps(label)
        with self.world.model.fail_together(label):
            yield

    def barrier(self, label: str) -> None:
        with self.exclusive():
            self._run_idle_steps(label)

    def close(self) -> None:
        if sys.exception() is None:  # The others may be waiting for something that this rank will now never do.
            with suppress(ModelingError):
                self.barrier("close")
        super().close()

    @torch.inference_mode()
    def _run_idle_steps(self, label: str | None) -> None:
        self.runner.run_idle_steps(self.scheduler.running, label)
