"""Reward models and classifiers: a logit for each label, from one token's final hidden state."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.api.text.chat_template import is_messages
from modeling.api.text.prompts import Prompts
from modeling.arrays import Array, upload
from modeling.engine.engine import Engine
from modeling.engine.multimodal.prompt import find_images
from modeling.engine.request import Job, Request
from modeling.engine.scheduling.scheduler import not_finite
from modeling.errors import ModelingError
from modeling.loading.heads import is_classifier


def _up_to_pooled_token(prompts: Prompts, given: Any, what: str, pad: int | None) -> Array:
    """As in transformers, that is the last one that is not the config's pad token, or else the first."""
    tokens = prompts.fitting(prompts.messages(given, what), what) if is_messages(given) else prompts.prompt(given, what)
    return tokens[: np.flatnonzero(tokens != pad).max(initial=0) + 1]


def adapter_classifier(engine: Engine, slot: int) -> Tensor | None:
    """The weight of the classification head that the adapter in `slot` brings, if it brings one."""
    adapter = engine.runner.adapters.loaded.get(slot)
    return adapter.tensors.classifier if adapter else None


def _head(engine: Engine, slot: int) -> tuple[int, Callable[[Tensor], Tensor]]:
    """The number of labels, and the function from hidden states to their logits."""
    if (weight := adapter_classifier(engine, slot)) is not None:
        return len(weight), lambda hidden: F.linear(hidden.float(), weight)
    if not is_classifier(engine.model.config):
        raise ModelingError(
            "classify needs a ...ForSequenceClassification checkpoint, or an adapter with task_type SEQ_CLS."
        )
    return engine.model.config.num_labels, lambda hidden: engine.model.get_submodule("score")(hidden).float()


def classify(engine: Engine, prompts: Sequence[Prompts], inputs: Sequence[Any]) -> Tensor:
    heads = {own.adapter: _head(engine, own.adapter) for own in prompts}
    labels, *others = {count for count, _ in heads.values()} or {engine.model.config.num_labels}
    if others:
        raise ModelingError(f"The adapters of one call must have as many labels each, not {labels} and {others[0]}.")
    pad = getattr(engine.model.config, "pad_token_id", None)
    encoded = [_up_to_pooled_token(prompts[i], given, f"input {i}", pad) for i, given in enumerate(inputs)]
    # Inputs with the same start go side by side, so that it is still cached when the next one needs it.
    order = np.array(sorted(range(len(inputs)), key=lambda i: (prompts[i].adapter, encoded[i].tobytes())), np.int64)
    requests = [
        Request(tokens, wanted=np.array([len(tokens) - 1]), adapter=own.adapter, images=find_images(tokens, own.images))
        for own, tokens in ((prompts[i], encoded[i]) for i in order)
    ]
    logits = torch.empty(len(inputs), labels, dtype=torch.float32, device=engine.device.torch)

    def reader(hidden: Tensor, numbers: Array) -> None:  # Each call is for one adapter.
        logits[upload(order[numbers], logits.device)] = heads[requests[numbers[0]].adapter][1](hidden)

    engine.run(Job(requests, reader))
    if not logits.isfinite().all():
        raise not_finite()
    return logits
