"""`generate`, as in transformers."""

from collections.abc import Mapping
from typing import Any

import torch

from modeling import checks
from modeling.errors import ModelingError, unknown
from modeling.loading.generation import token_ids
from modeling.runtime.completion import fresh_seeds
from modeling.runtime.engine import Engine
from modeling.runtime.padded import Padded
from modeling.runtime.request import Job, Request, Sampling

_DEFAULTS: dict[str, Any] = {
    "max_new_tokens": None,
    "max_length": None,
    "do_sample": False,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "num_return_sequences": 1,
    "eos_token_id": None,
    "pad_token_id": None,
}
_WITHOUT_EFFECT = ("bos_token_id", "use_cache", "transformers_version", "_from_model_config")


def generate(engine: Engine, batch: Padded, stored: Mapping[str, Any], options: Mapping[str, Any]) -> torch.Tensor:
    settings = dict(_DEFAULTS)
    for name, value in (*stored.items(), *options.items()):
        if name in ("output_attentions", "output_hidden_states") and not value:
            continue
        if name not in _DEFAULTS and name not in _WITHOUT_EFFECT:
            raise unknown("generation option", name, _DEFAULTS)
        settings[name] = _DEFAULTS.get(name) if value is None else value

    width = batch.ids.shape[1]
    if settings["max_new_tokens"] is not None:
        count = checks.integer("max_new_tokens", settings["max_new_tokens"], least=1)
    elif settings["max_length"] is not None:
        count = checks.integer("max_length", settings["max_length"], least=width + 1) - width
    else:
        count = 20
    if (longest := max(map(len, batch.rows))) + count - 1 > engine.context:
        raise ModelingError(
            f"{longest} prompt tokens and {count} new ones exceed the context length of {engine.context}."
        )

    sampling = Sampling(repetition_penalty=settings["repetition_penalty"])
    copies = checks.integer("num_return_sequences", settings["num_return_sequences"], least=1)
    rows = [row for row in batch.rows for _ in range(copies)]
    seeds = [0] * len(rows)
    if checks.flag("do_sample", settings["do_sample"]):
        checks.positive("With do_sample, temperature", settings["temperature"])
        sampling = Sampling(
            **{name: settings[name] for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
        )
        seeds = fresh_seeds(len(rows))
    elif copies > 1:
        raise ModelingError("num_return_sequences above 1 needs do_sample=True.")

    eos = token_ids(settings["eos_token_id"], "eos_token_id")
    pad = (*token_ids(settings["pad_token_id"], "pad_token_id"), *eos, 0)[0]
    requests = [Request(row, count, sampling, seed, eos) for row, seed in zip(rows, seeds, strict=True)]
    engine.run(Job(requests))
    outputs = [torch.from_numpy(request.output).long() for request in requests]
    padded = torch.nn.utils.rnn.pad_sequence(outputs, batch_first=True, padding_value=pad)
    return torch.cat([batch.ids.repeat_interleave(copies, 0), padded.to(batch.ids.device)], 1)
