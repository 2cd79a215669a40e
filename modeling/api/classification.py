"""Reward models and classifiers: a logit for each label, from one token's final hidden state."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.api.calls import Call
from modeling.api.text.chat_template import is_messages
from modeling.api.text.prompts import PromptEncoder, prepare_each
from modeling.arrays import Array, upload
from modeling.engine.engine import Engine
from modeling.engine.multimodal.prompt import find_images
from modeling.engine.request import Job, Request
from modeling.engine.scheduling.scheduler import not_finite
from modeling.errors import ModelingError
from modeling.layers.model import is_classifier
from modeling.loading.heads import ValueHead


def _encode(encoders: Sequence[PromptEncoder], inputs: Sequence[Any]) -> Iterator[Array]:
    rendered = [
        encoder.render_whole(given, f"input {index}") if is_messages(given) else None
        for index, (encoder, given) in enumerate(zip(encoders, inputs, strict=True))
    ]
    prepare_each(encoders, inputs)
    prepare_each(encoders, rendered, special_tokens=False)
    for index, (encoder, given, text) in enumerate(zip(encoders, inputs, rendered, strict=True)):
        what = f"input {index}"
        if text is None:
            yield encoder.prompt(given, what)
        else:
            yield encoder.fitting(encoder.encode(text, what, False) if isinstance(text, str) else text, what)


def _up_to_pooled_token(tokens: Array, pad: int | None) -> Array:
    """As in transformers, the pooled token is the last that is not padding, or else the first."""
    return tokens[: np.flatnonzero(tokens != pad).max(initial=0) + 1]


def adapter_classifier(engine: Engine, slot: int) -> Tensor | None:
    """The weight of the classification head that the adapter in `slot` brings, if it brings one."""
    adapter = engine.runner.adapters.loaded.get(slot)
    return adapter.tensors.classifier if adapter else None


def refuse_classifiers(engine: Engine, encoders: Iterable[PromptEncoder]) -> None:
    """For requests that need the logits of tokens."""
    if any(adapter_classifier(engine, encoder.adapter) is not None for encoder in set(encoders)):
        raise ModelingError("This adapter has a classification head, so it can only classify or embed.")


class _Head(NamedTuple):
    labels: int
    logits: Callable[[Tensor], Tensor]
    """From final hidden states."""
    pad_token_id: int | None
    """What is passed over at the end of an input."""


def _head(engine: Engine, slot: int, value_head: ValueHead | None) -> _Head:
    config = engine.model.config
    pad = getattr(config, "pad_token_id", None)
    if (weight := adapter_classifier(engine, slot)) is not None:
        trained_with = engine.runner.adapters.loaded[slot].tensors.pad_token_id
        pad = pad if trained_with is None else trained_with
        return _Head(len(weight), lambda hidden: F.linear(hidden.float(), weight), pad)
    if is_classifier(config):
        return _Head(config.num_labels, lambda hidden: engine.model.get_submodule("score")(hidden).float(), pad)
    if value_head is None:
        raise ModelingError(
            "classify needs a ...ForSequenceClassification checkpoint, an adapter with task_type SEQ_CLS, or a "
            "value_head.safetensors."
        )
    return _Head(1, lambda hidden: F.linear(hidden.float(), value_head.weight, value_head.bias), None)


def classify(
    engine: Engine,
    encoders: Sequence[PromptEncoder],
    inputs: Sequence[Any],
    value_heads: Mapping[int, ValueHead | None],
) -> Call[Tensor]:
    """`value_heads` are by adapter slot."""
    heads = {slot: _head(engine, slot, value_heads.get(slot)) for slot in {encoder.adapter for encoder in encoders}}
    labels, *other_counts = {head.labels for head in heads.values()} or {engine.model.config.num_labels}
    if other_counts:
        raise ModelingError(
            f"The adapters of one call must have as many labels each, not {labels} and {other_counts[0]}."
        )
    pads = [heads[encoder.adapter].pad_token_id for encoder in encoders]
    encoded = list(map(_up_to_pooled_token, _encode(encoders, inputs), pads))
    # Inputs with the same start go side by side, so that it is still cached when the next one needs it.
    order = np.array(sorted(range(len(inputs)), key=lambda i: (encoders[i].adapter, encoded[i].tobytes())), np.int64)
    requests = [
        Request(
            tokens,
            output_positions=np.array([len(tokens) - 1]),
            adapter=encoder.adapter,
            images=find_images(tokens, encoder.images),
        )
        for encoder, tokens in ((encoders[i], encoded[i]) for i in order)
    ]
    logits = torch.empty(len(inputs), labels, dtype=torch.float32, device=engine.device.torch)

    def on_hidden_states(hidden: Tensor, output_indices: Array) -> None:  # Each call is for one adapter.
        logits[upload(order[output_indices], logits.device)] = heads[requests[output_indices[0]].adapter].logits(hidden)

    yield Job(requests, on_hidden_states)
    if not logits.isfinite().all():
        raise not_finite()
    return logits
