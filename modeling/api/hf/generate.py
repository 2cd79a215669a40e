"""`generate`, as in transformers.

Its callbacks see the whole padded batch, one column at a time, while the engine advances each row on its own. Stopping
criteria can trail behind the engine. Logits processors cannot, so each row pauses until all have their logits.
"""

from collections.abc import Generator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from modeling.api.hf.beam_search import beam_search
from modeling.api.hf.generation_config import GenerateSettings
from modeling.api.hf.padding import Padded
from modeling.api.hf.processed_columns import ProcessedColumns
from modeling.api.hf.sequences import Sequences
from modeling.api.hf.stopping_criteria import stopping_criteria
from modeling.api.hf.unimplemented import NoCache, cache_field
from modeling.arrays import Array
from modeling.engine.engine import Engine
from modeling.engine.limits import check_free_memory
from modeling.engine.request import Job, Request
from modeling.engine.sampling.sampler import fresh_seeds
from modeling.errors import ModelingError


def _requests(batch: Padded, settings: GenerateSettings, count: int) -> list[Request]:
    seeds = fresh_seeds(len(batch.rows)) if settings["do_sample"] else [0] * len(batch.rows)
    eos = [token for token in settings.eos if token < batch.vocabulary]
    least = max(settings["min_new_tokens"], settings["min_length"] - batch.ids.shape[1])
    return [
        Request(row, count, settings.sampling, seed, eos, least, adapter=adapter, images=images)
        for row, seed, adapter, images in zip(batch.rows, seeds, batch.adapters, batch.images, strict=True)
    ]


def _sampled_columns(engine: Engine, requests: list[Request], result: Sequences) -> Generator[Array, None, None]:
    """Each column of new tokens, once every row that is not finished has its token."""
    seen: list[Array] = [np.zeros(0, np.int32)] * len(requests)

    def record_output(row: int, output: Array) -> bool:
        seen[row] = output.copy()
        return bool(result.finished[row])

    for row, request in enumerate(requests):
        request.stop_condition = partial(record_output, row)
    column = 0
    with closing(engine.steps(Job(requests))) as steps:
        for _ in chain(steps, [None]):
            outputs = [r.output if r.finish_reason else output for r, output in zip(requests, seen, strict=True)]
            while all(done or len(output) > column for done, output in zip(result.finished, outputs, strict=True)):
                yield np.array([output[column] if len(output) > column else 0 for output in outputs], np.int64)
                column += 1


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
    result = Sequences(batch.ids, count, settings, criteria)
    if settings.needs_scores or criteria or streamer is not None:
        if streamer is not None:
            streamer.put(batch.ids.cpu())
        if settings.needs_scores:
            columns = ProcessedColumns(engine, batch, settings, result).columns(count)
        else:
            columns = _sampled_columns(engine, _requests(batch, settings, count), result)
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

    return GenerateDecoderOnlyOutput(
        sequences, result.scores, result.logits, **cache_field(GenerateDecoderOnlyOutput, NoCache())
    )
