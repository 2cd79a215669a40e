"""`generate`, as in transformers.

Its callbacks see the whole padded batch, one column at a time, while the engine advances each row on its own. Stopping
criteria can trail behind the engine. Logits processors cannot, so each row pauses until all have their logits.
"""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from modeling.api.hf.beam_search import beam_search
from modeling.api.hf.generation_config import GenerateSettings
from modeling.api.hf.logits_processors import apply_processors, logits_processors, should_stop, stopping_criteria
from modeling.api.hf.padding import Padded
from modeling.api.hf.unimplemented import NoCache
from modeling.arrays import Array
from modeling.engine.engine import Engine
from modeling.engine.limits import check_fits, check_free_memory
from modeling.engine.request import Job, Request
from modeling.engine.sampling.sampler import fresh_seeds
from modeling.errors import ModelingError


class _Sequences:
    """The padded [batch, length] result, which grows by a column at a time and runs the caller's callbacks."""

    def __init__(self, ids: Tensor, count: int, settings: GenerateSettings, criteria: Sequence[Any]) -> None:
        self._all = torch.cat([ids, ids.new_full((len(ids), count), settings.pad)], 1)
        self._width, self._settings, self._criteria = ids.shape[1], settings, criteria
        self.finished, self.new_tokens = np.zeros(len(ids), bool), 0
        self.scores: tuple[Tensor, ...] | None = None
        self.logits: tuple[Tensor, ...] | None = None
        if settings["return_dict_in_generate"]:
            self.scores, self.logits = (() if settings[name] else None for name in ("output_scores", "output_logits"))

    @property
    def ids(self) -> Tensor:
        return self._all[:, : self._width]

    def append(self, tokens: Array) -> None:
        column = torch.from_numpy(np.where(self.finished, self._settings.pad, tokens))
        self._all[:, self._width] = column
        self._width, self.new_tokens = self._width + 1, self.new_tokens + 1
        if (streamer := self._settings["streamer"]) is not None:
            streamer.put(column)
        self.finished |= np.isin(tokens, self._settings.eos)
        self.finished |= should_stop(self._criteria, self.ids, self.scores)


def _requests(batch: Padded, settings: GenerateSettings, count: int) -> list[Request]:
    seeds = fresh_seeds(len(batch.rows)) if settings["do_sample"] else [0] * len(batch.rows)
    return [
        Request(row, count, settings.sampling, seed, settings.eos, adapter=adapter, images=images)
        for row, seed, adapter, images in zip(batch.rows, seeds, batch.adapters, batch.images, strict=True)
    ]


class _BatchProcessors:
    """transformers' logits processors, which take a whole batch, as one logits processor for each request.

    They run between steps, in the caller's thread, and so may call the model themselves.
    """

    def __init__(
        self, engine: Engine, batch: Padded, settings: GenerateSettings, result: _Sequences, count: int
    ) -> None:
        self._engine, self._settings, self._result, device = engine, settings, result, engine.device.torch
        self._processors = logits_processors(settings, batch.ids.shape[1], batch.vocabulary, device)
        self._logits = self._scores = torch.empty(len(batch.rows), batch.vocabulary, dtype=torch.float32, device=device)
        self._arrived, self._columns = np.zeros(len(batch.rows), bool), 0
        # As in transformers, a finished row goes on with the pad id, so it is the result that ends the requests.
        self.requests = [
            Request(
                tokens,
                min(count, max(engine.layout.tokens + 1 - len(tokens), 1)),
                logits_processor=partial(self._scores_of, row),
                adapter=adapter,
                images=batch.images[row],
            )
            for row, (tokens, adapter) in enumerate(zip(batch.rows, batch.adapters, strict=True))
        ]

    def _scores_of(self, row: int, tokens: Array, logits: Tensor) -> Tensor | None:
        if len(tokens) - self.requests[row].prompt_length < self._columns:
            return self._scores[row]
        self._logits[row], self._arrived[row] = logits, True
        return None

    def resume(self, job: Job) -> None:
        """If every row has its logits, process them and let the rows go on."""
        for request in self.requests:
            if request.finish_reason and len(request.output) == self._result.new_tokens:  # It has filled the KV pool.
                longer = Request(request.tokens[: request.prompt_length], request.max_new_tokens + 1)
                check_fits(longer, self._engine.layout)
        if self._arrived.all() and self._result.new_tokens == self._columns:
            self._scores = self._process(self._logits.clone())
            self._arrived[:], self._columns = False, self._columns + 1
            self._engine.resume(job)

    def _process(self, logits: Tensor) -> Tensor:
        result = self._result
        scores = apply_processors(self._processors, result.ids.to(logits.device), logits)
        result.scores = None if result.scores is None else (*result.scores, scores)
        result.logits = None if result.logits is None else (*result.logits, logits)
        if self._settings["do_sample"]:  # Gumbel noise from torch's generator: a seed gives the draws of transformers.
            scores = scores - torch.empty_like(scores).exponential_().clamp(min=1e-30).log()
        scores = (scores - scores.amax(-1, keepdim=True)).float()
        scores[np.flatnonzero(result.finished), min(self._settings.pad, scores.shape[1] - 1)] = torch.finfo().max
        return scores


def _columns(
    engine: Engine, requests: list[Request], result: _Sequences, resume: Callable[[Job], None] | None
) -> Generator[Array, None, None]:
    """Each column of new tokens, once every row that is not finished has its token."""
    seen: list[Array] = [np.zeros(0, np.int32)] * len(requests)

    def record_output(row: int, output: Array) -> bool:
        seen[row] = output.copy()
        return bool(result.finished[row]) and resume is None

    for row, request in enumerate(requests):
        request.stop_condition = partial(record_output, row)
    column, job = 0, Job(requests)

    def whole_columns() -> Generator[Array, None, None]:
        nonlocal column
        outputs = [r.output if r.finish_reason else output for r, output in zip(requests, seen, strict=True)]
        while all(done or len(output) > column for done, output in zip(result.finished, outputs, strict=True)):
            yield np.array([output[column] if len(output) > column else 0 for output in outputs], np.int64)
            column += 1

    with closing(engine.steps(job)) as steps:
        for _ in steps:
            yield from whole_columns()
            if resume:
                resume(job)
                yield from whole_columns()
    yield from whole_columns()
    if resume:
        resume(job)


def generate(engine: Engine, batch: Padded, settings: GenerateSettings, tokenizer: Any) -> Any:
    count = settings.new_tokens(batch.ids.shape[1])
    longest = max(map(len, batch.rows))
    tokens_left = engine.context + 1 - longest
    if count > tokens_left and settings["max_new_tokens"] is not None:
        raise ModelingError(
            f"{longest} prompt tokens and {count} new ones exceed the context length of {engine.context}."
        )
    count = min(count, tokens_left)
    rows = len(batch.rows) * settings.copies
    size = rows * (batch.ids.shape[1] + count) * 8
    check_free_memory(engine.device, size, f"{rows:,} sequences", "Ask for fewer at a time.")
    if settings["num_beams"] > 1:
        return beam_search(engine, batch, settings, tokenizer, count)
    batch = batch.repeated(settings.copies)
    criteria = stopping_criteria(settings, tokenizer)
    streamer = settings["streamer"]
    result = _Sequences(batch.ids, count, settings, criteria)
    if settings.needs_scores or criteria or streamer is not None:
        if streamer is not None:
            streamer.put(batch.ids.cpu())
        if settings.needs_scores:
            processors = _BatchProcessors(engine, batch, settings, result, count)
            columns = _columns(engine, processors.requests, result, processors.resume)
        else:
            columns = _columns(engine, _requests(batch, settings, count), result, None)
        with closing(columns):
            for _, column in zip(range(count), columns, strict=False):
                result.append(column)
                if criteria:
                    result.finished = engine.world.agreed(result.finished)
                if result.finished.all():
                    break
        if streamer is not None:
            streamer.end()
        sequences = result.ids.contiguous()
    else:
        engine.run(Job(requests := _requests(batch, settings, count)))
        outputs = [torch.from_numpy(request.output).long() for request in requests]
        padded = torch.nn.utils.rnn.pad_sequence(outputs, batch_first=True, padding_value=settings.pad)
        sequences = torch.cat([batch.ids, padded.to(batch.ids.device)], 1)
    if not settings["return_dict_in_generate"]:
        return sequences
    from transformers.generation import GenerateDecoderOnlyOutput

    return GenerateDecoderOnlyOutput(sequences, result.scores, result.logits, past_key_values=NoCache())
