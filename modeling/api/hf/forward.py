"""Calling the model on a padded batch, as in transformers."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from modeling import checks
from modeling.api.hf.padding import Padded, integer_matrix
from modeling.api.hf.unimplemented import NoCache, cache_field
from modeling.api.scoring import head_rows
from modeling.arrays import Array, upload
from modeling.engine.engine import Engine
from modeling.engine.limits import check_free_memory
from modeling.engine.request import Job, Request
from modeling.engine.runner.hidden_states import blocks_of
from modeling.engine.scheduling.scheduler import not_finite
from modeling.errors import ModelingError, unknown

IGNORED_LABEL = -100
_OPTIONS = ("position_ids", "logits_to_keep", "output_hidden_states", "use_cache", "return_dict")


def _targets(batch: Padded, labels: Any) -> tuple[Array, Array]:
    """The flat places whose logits predict a label, and those labels. Padding neither predicts nor is predicted."""
    flat = integer_matrix("labels", labels, batch.ids.shape).cpu().numpy().reshape(-1)
    indices = np.flatnonzero(batch.mask)
    same_row = indices[1:] // batch.mask.shape[1] == indices[:-1] // batch.mask.shape[1]
    scored = same_row & (flat[indices[1:]] != IGNORED_LABEL)
    targets = flat[indices[1:]][scored]
    if not len(targets):
        raise ModelingError("labels leave nothing to predict: every label after a row's first token is -100 or masked.")
    if (outside := (targets < 0) | (targets >= batch.vocabulary)).any():
        raise ModelingError(
            f"labels hold {targets[outside][0]}, which is neither -100 nor in the vocabulary of {batch.vocabulary}."
        )
    return indices[:-1][scored], targets


def _check_positions(batch: Padded, position_ids: Any) -> None:
    if any(images and images.placed[0][0].grid for images in batch.images):
        raise ModelingError(
            "position_ids cannot be given with M-RoPE, which takes them from the images. Leave them out."
        )
    given = integer_matrix("position_ids", position_ids).cpu().numpy()
    fits = given.shape in (batch.mask.shape, (1, batch.mask.shape[1]))
    if not fits or ((given != batch.mask.cumsum(1) - 1) & batch.mask).any():
        raise ModelingError("position_ids may only count the tokens that the mask keeps, from 0. Leave them out.")


def _kept_columns(width: int, keep: Any) -> Array:
    if not isinstance(keep, Tensor):
        return np.arange(width)[-checks.integer("logits_to_keep", keep, least=0) :]
    columns = keep.cpu().numpy()
    if (
        columns.ndim != 1
        or columns.dtype.kind != "i"
        or not len(columns)
        or not -width <= min(columns) <= max(columns) < width
    ):
        raise ModelingError(f"logits_to_keep must be a count, or a flat tensor of positions below {width}.")
    return columns % width


def forward(engine: Engine, batch: Padded, labels: Any, dtype: torch.dtype, options: Mapping[str, Any]) -> Any:
    """`lm(input_ids)`. Logits and hidden states at masked places are 0."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    for name in options.keys() - _OPTIONS:
        raise unknown("argument", name, ["input_ids", "attention_mask", "labels", "adapter", *_OPTIONS])
    given = {name: value for name, value in options.items() if value is not None}
    if "position_ids" in given:
        _check_positions(batch, given["position_ids"])
    all_hidden_states = checks.flag("output_hidden_states", given.get("output_hidden_states", False))
    use_cache, return_dict = (checks.flag(name, given.get(name, True)) for name in ("use_cache", "return_dict"))
    kept = _kept_columns(batch.mask.shape[1], given.get("logits_to_keep", 0))
    if labels is not None and not np.array_equal(kept, np.arange(batch.mask.shape[1])):
        raise ModelingError("labels need the logits of every position, so they cannot go with logits_to_keep.")
    scored = None if labels is None else _targets(batch, labels)

    columns, order = np.unique(kept, return_inverse=True)
    positions = len(batch.rows) * len(columns)
    advice = "Pass fewer rows or logits_to_keep, or call score."
    size = positions * batch.vocabulary * dtype.itemsize
    check_free_memory(engine.device, size, f"The logits of {positions:,} positions", advice)
    logits, states = _run(engine, batch, columns, all_hidden_states, dtype)
    loss: Any = None
    if scored:
        parts = zip(*(upload(array, logits.device).split(head_rows(engine)) for array in scored), strict=True)
        flat = logits.flatten(0, 1)
        loss = sum(F.cross_entropy(flat[indices].float(), targets, reduction="sum") for indices, targets in parts)
        loss = loss / len(scored[0])
    output = CausalLMOutputWithPast(
        loss=loss,
        logits=logits if np.array_equal(columns, kept) else logits[:, order],
        **cache_field(CausalLMOutputWithPast, NoCache() if use_cache else None),
        hidden_states=states,
    )
    return output if return_dict else output.to_tuple()


def _run(
    engine: Engine, batch: Padded, columns: Array, all_hidden_states: bool, dtype: torch.dtype
) -> tuple[Tensor, tuple[Tensor, ...] | None]:
    """The logits of `columns`, and with `all_hidden_states` the hidden states, both padded like the batch."""
    model, device, size = engine.model, engine.device.torch, head_rows(engine)
    count, width = batch.mask.shape
    logits_index = np.full((count, width), -1)
    logits_index[:, columns] = np.arange(count * len(columns)).reshape(count, -1)
    read = batch.mask & ((logits_index >= 0) | all_hidden_states)
    indices = np.flatnonzero(read)
    logits_indices = logits_index[read]

    logits = torch.zeros(count * len(columns), batch.vocabulary, dtype=dtype, device=device)
    layers = len(blocks_of(model)) + 1 if all_hidden_states else 0
    states = logits.new_zeros(layers, count * width, model.config.hidden_size if layers else 0)
    finite = torch.ones((), dtype=torch.bool, device=device)

    def on_hidden_states(hidden: Tensor, output_indices: Array) -> None:
        if all_hidden_states:
            states[:, upload(indices[output_indices], device)] = hidden.transpose(0, 1).to(dtype)
            with_logits = np.flatnonzero(logits_indices[output_indices] >= 0)
            hidden, output_indices = hidden[upload(with_logits, device), -1], output_indices[with_logits]
        for start in range(0, len(output_indices), size):
            values = model.logits(hidden[start : start + size]).to(dtype)
            logits[upload(logits_indices[output_indices[start : start + size]], device)] = values
            finite.logical_and_(values.isfinite().all())

    output_positions = [np.flatnonzero(row_read[kept]) for row_read, kept in zip(read, batch.mask, strict=True)]
    requests = [
        Request(row[: positions[-1] + 1], output_positions=positions, adapter=adapter, images=images)
        for row, positions, adapter, images in zip(
            batch.rows, output_positions, batch.adapters, batch.images, strict=True
        )
        if len(positions)
    ]
    engine.run(Job(requests, on_hidden_states, all_hidden_states))
    if not finite:
        raise not_finite()
    return logits.view(count, len(columns), -1), states.unflatten(1, (count, width)).unbind() if layers else None
