"""Calling the model on a padded batch, as in transformers."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from modeling.arrays import Array, upload
from modeling.errors import ModelingError
from modeling.runtime.engine import Engine, not_finite
from modeling.runtime.padded import Padded, integer_matrix
from modeling.runtime.request import Job, Request
from modeling.runtime.scoring import head_rows

IGNORED_LABEL = -100


def _targets(batch: Padded, labels: Any, vocabulary: int) -> tuple[Array, Array]:
    """The flat places whose logits predict a label, and those labels. Padding neither predicts nor is predicted."""
    flat, places = (
        integer_matrix("labels", labels, batch.ids.shape).cpu().numpy().reshape(-1),
        np.flatnonzero(batch.mask),
    )
    same_row = places[1:] // batch.mask.shape[1] == places[:-1] // batch.mask.shape[1]
    scored = same_row & (flat[places[1:]] != IGNORED_LABEL)
    targets = flat[places[1:]][scored].astype(np.int64)
    if not len(targets):
        raise ModelingError("labels leave nothing to predict: every label after a row's first token is -100 or masked.")
    if (outside := (targets < 0) | (targets >= vocabulary)).any():
        raise ModelingError(
            f"labels hold {targets[outside][0]}, which is neither -100 nor in the vocabulary of {vocabulary}."
        )
    return places[:-1][scored], targets


def forward(engine: Engine, batch: Padded, labels: Any, dtype: torch.dtype) -> Any:
    """Logits at masked places are 0."""
    from transformers.modeling_outputs import CausalLMOutput

    model, device, size = engine.model, engine.device.torch, head_rows(engine)
    scored = None if labels is None else _targets(batch, labels, model.vocab_size)
    places = np.flatnonzero(batch.mask)
    logits = torch.zeros(batch.mask.size, model.vocab_size, dtype=dtype, device=device)
    finite = torch.ones((), dtype=torch.bool, device=device)

    def reader(hidden: Tensor, numbers: Array) -> None:
        for rows, own in zip(hidden.split(size), upload(places[numbers], device).split(size), strict=True):
            logits[own] = values = model.logits(rows).to(dtype)
            finite.logical_and_(values.isfinite().all())

    engine.run(Job([Request(row, wanted=np.arange(len(row))) for row in batch.rows], reader))
    if not finite:
        raise not_finite()
    loss: Any = None
    if scored:
        parts = zip(*(upload(array, device).split(size) for array in scored), strict=True)
        loss = sum(F.cross_entropy(logits[own].float(), targets, reduction="sum") for own, targets in parts) / len(
            scored[0]
        )
    shaped: Any = logits.view(*batch.mask.shape, -1)
    return CausalLMOutput(loss=loss, logits=shaped)
