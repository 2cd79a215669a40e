"""The tokens of `generate` where logits processors choose them, or the caller wants their scores."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import numpy as np
import torch
from torch import Tensor

from modeling.api.hf.generation_config import GenerateSettings
from modeling.api.hf.logits_processors import apply_processor, check_peaks, logits_processors
from modeling.api.hf.padding import Padded
from modeling.api.hf.sequences import Sequences
from modeling.api.hf.token_bans import TokenBans, as_token_bans
from modeling.arrays import Array, upload
from modeling.engine.engine import Engine
from modeling.engine.limits import check_fits
from modeling.engine.request import Job, Request
from modeling.engine.sampling.sampler import SamplingNeeds


class _Warp:
    """Temperature and truncation by the engine's kernels. The processors of transformers would sort every row."""

    def __init__(self, engine: Engine, settings: GenerateSettings, rows: int) -> None:
        self._engine = engine
        with engine.exclusive():
            self._warped = engine.runner.sampler.warper(settings.sampling, rows)

    def __call__(self, _: Array, scores: Tensor) -> Tensor:
        with self._engine.exclusive():
            return self._warped(scores)


class ProcessedColumns:
    """Runs transformers' processors, which take a whole batch, once every row has its logits.

    They run between steps, in the caller's thread, and so may call the model themselves. Their tokens stay on the
    device, and the host reads them only once the next step is queued.
    """

    def __init__(self, engine: Engine, batch: Padded, settings: GenerateSettings, result: Sequences) -> None:
        self._engine, self._batch, self._settings, self._result = engine, batch, settings, result
        self._device = engine.device.torch
        warp = _Warp(engine, settings, len(batch.rows)) if SamplingNeeds.of(settings.sampling).truncation else None
        self._processors = [
            as_token_bans(processor, batch.vocabulary, self._device) or processor
            for processor in logits_processors(settings, batch.ids.shape[1], batch.vocabulary, self._device, warp)
        ]
        self._column, self._rows = 0, np.arange(len(batch.rows))
        self._arrived: list[tuple[Array, Tensor]] = []
        """The logits of this column so far, with their rows."""
        self._has_logits = np.zeros(len(batch.rows), bool)
        self._tokens = torch.empty(0)
        """The last column."""
        self._lost_tokens = False
        """A fault has set some rows back by that column."""

    def columns(self, count: int) -> Generator[Array, None, None]:
        """Each column of new tokens. The caller appends it to the result before it asks for the next."""
        engine, batch = self._engine, self._batch
        # As in transformers, a finished row goes on with the pad id, so it is the result that ends the requests.
        requests = [
            Request(
                row, min(count, max(engine.layout.longest_request + 1 - len(row), 1)), adapter=adapter, images=images
            )
            for row, adapter, images in zip(batch.rows, batch.adapters, batch.images, strict=True)
        ]
        job, shortest = Job(requests, on_logits=self._keep), min(requests, key=lambda request: request.max_new_tokens)
        with closing(engine.steps(job)) as steps:
            logits = self._next_logits(job, steps)
            for _ in range(shortest.max_new_tokens - 1):
                tokens = self._choose(job, logits)
                if not engine.device.asynchronous:
                    yield tokens()
                logits = self._next_logits(job, steps)
                if engine.device.asynchronous:
                    yield tokens()
            yield self._choose(job, logits)()
        check_fits(Request(shortest.tokens[: shortest.prompt_length], shortest.max_new_tokens + 1), engine.layout)

    @torch.inference_mode(False)
    def _keep(self, logits: Tensor, rows: Array, lengths: Array) -> None:
        self._lost_tokens |= bool((lengths < self._column).any())
        if (new := (lengths == self._column) & ~self._has_logits[rows]).any():
            logits = logits if new.all() else logits[upload(np.flatnonzero(new), self._device)]
            self._arrived.append((rows[new], logits.to(torch.float32, copy=True)))
            self._has_logits[rows[new]] = True

    def _next_logits(self, job: Job, steps: Iterator[None]) -> Tensor:
        while not self._has_logits.all():
            next(steps)
            if self._lost_tokens:
                self._lost_tokens = False
                self._engine.resume(job, self._tokens, self._column - 1)
        rows, parts = zip(*self._arrived, strict=True)
        order, logits = np.concatenate(rows), torch.cat(parts) if parts[1:] else parts[0]
        return logits if (order == self._rows).all() else logits[upload(order.argsort(), self._device)]

    def _choose(self, job: Job, logits: Tensor) -> Callable[[], Array]:
        """Queue the choice of a column. The result waits for it."""
        result, device = self._result, self._device
        result.logits = None if result.logits is None else (*result.logits, logits.clone())
        scores, logit_peaks = logits, logits.amax(-1) if self._processors else None
        for processor in self._processors:
            ids = result.host_ids if isinstance(processor, TokenBans | _Warp) else upload(result.ids, device)
            scores = apply_processor(processor, ids, scores)
        result.scores = None if result.scores is None else (*result.scores, scores)
        if self._settings["do_sample"]:  # Gumbel noise from torch's generator: a seed gives the draws of transformers.
            scores = scores - torch.empty_like(scores).exponential_().clamp(min=1e-30).log()
        peaks, tokens = scores.max(-1)
        self._tokens = tokens.int()
        if result.finished.any():
            self._tokens.masked_fill_(upload(result.finished, device), min(self._settings.pad, scores.shape[1] - 1))
        self._column, self._arrived, self._has_logits = self._column + 1, [], np.zeros_like(self._has_logits)
        self._engine.resume(job, self._tokens, self._column - 1)
        summary = [self._tokens, peaks if logit_peaks is None else logit_peaks, peaks]
        download = self._engine.device.download(torch.stack(summary))

        def wait() -> Array:
            tokens, logit_peaks, score_peaks = download().numpy()
            check_peaks(logit_peaks, score_peaks)
            return tokens.astype(np.int64)

        return wait
